// Writes tasks, calls and rows to a lane of the client's shared memory, as docs/protocol.md says.
#pragma once

#include <cxxabi.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <memory>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "periods.h"
#include "ring.h"

#include "frames.h"  // after ring.h
#include "sites.h"

namespace collector::cupti {

// A kernel's grid, its block and its registers. All zero for any other task.
using Config = std::array<int32_t, 7>;

struct Task {
    uint32_t label;
    int64_t start_ns, duration_ns;
    int32_t device;
    int64_t stream, correlation, blocks;
    bool is_finished;
};

// Any thread may call `add_label` and `write_call`. The caller of any other method holds one lock.
class Writer {
  public:
    Writer(void* memory, const collector_geometry* geometry, uint32_t lane) : lanes_(geometry->lanes), index_(lane) {
        collector_lane_init(&lane_, memory, geometry, lane);
        too_many_ = add_label("<too many names>", "kernel");
    }

    uint32_t add_label(const char* name, const char* kind) {
        const char* const texts[] = {name, kind, "", "", "", ""};
        const uint32_t id = collector_new_label_id(&lane_, lanes_, index_);
        return id <= COLLECTOR_MAX_LABEL_ID && collector_write_label(&lane_, id, texts) ? id : too_many_;
    }

    // The label of a task of that name which the operator with the label `launcher` has launched.
    uint32_t task_label(const char* name, const char* kind, int32_t launcher, const Config& config) {
        Launched key{name_label(name, kind), launcher, config};
        // Grids that never repeat must not crowd out the shapes, nor those the names.
        if (launched_.size() >= kMostConfigs && !launched_.count(key)) key.config = {};
        if (launched_.size() >= kMostPairs && !launched_.count(key)) key.launcher = kNone;
        const auto [place, is_new] = launched_.try_emplace(key);
        if (is_new) place->second = add_task_label(key);
        return place->second;
    }

    void write_call(uint32_t label, int64_t id, const Launch& call, int64_t end_ns, uint32_t thread) {
        label |= call.is_in_range ? COLLECTOR_IN_RANGE : 0;
        const collector_record record{call.time_ns, end_ns, collector_with_site(0, call.site), id,
                                      call.parent,  call.step, label, thread, 0};
        collector_write_span(&lane_, &record);
    }

    // Returns false if tasks were dropped for lack of room.
    bool add(const Task& task, const Launch& launch) {
        const size_t at = count_++;
        Columns& to = *columns_;
        to.label[at] = task.label, to.start_ns[at] = task.start_ns, to.duration_ns[at] = task.duration_ns;
        to.device[at] = task.device, to.stream[at] = task.stream, to.task[at] = task.correlation;
        to.blocks[at] = task.blocks, to.parent[at] = launch.parent, to.step[at] = launch.step;
        to.launch_ns[at] = launch.time_ns, to.site[at] = launch.site ? static_cast<int32_t>(launch.site) : kNone;
        to.flags[at] = (launch.is_in_range ? kInRange : 0) | (task.is_finished ? 0 : kUnfinished);
        return count_ < kBatch || write_tasks();
    }

    // Returns false if they were dropped for lack of room.
    bool write_tasks() {
        if (!count_) return true;
        const Columns& from = *columns_;
        collector_frame frame = start_frame("spans", 14, count_ * sizeof(Columns) / kBatch);
        const auto put = [&](const char* name, const auto& column) {
            collector_put_tagged(&frame, name, 0xc6, count_ * sizeof column[0], 4);
            collector_put(&frame, column, count_ * sizeof column[0]);
        };
        collector_put_unsigned(&frame, "count", count_);
        collector_put_unsigned(&frame, "total", lane_.words[COLLECTOR_SPANS_SENT] + count_);
        put("label", from.label), put("start_ns", from.start_ns), put("duration_ns", from.duration_ns);
        put("device", from.device), put("stream", from.stream), put("task", from.task);
        put("blocks", from.blocks), put("parent", from.parent), put("step", from.step);
        put("launch_ns", from.launch_ns), put("site", from.site), put("flags", from.flags);
        const bool is_written = write(COLLECTOR_PACKETS, frame);
        count(is_written ? COLLECTOR_SPANS_SENT : COLLECTOR_SPANS_DROPPED, count_);
        count_ = 0;
        return is_written;
    }

    void write_windows(const std::vector<Window>& windows) {
        if (windows.empty()) return;
        collector_frame frame = start_rows("windows", 3, windows.size() * 3 * 9);
        collector_put_list(&frame, "time_ns", windows.size());
        for (const Window& each : windows) collector_put_tag(&frame, 0xd3, each.start_ns, 8);
        collector_put_list(&frame, "duration_ns", windows.size());
        for (const Window& each : windows) collector_put_tag(&frame, 0xd3, each.duration_ns, 8);
        collector_put_list(&frame, "step", windows.size());
        for (const Window& each : windows) {
            const bool is_nil = each.step == kNone;
            collector_put_tag(&frame, is_nil ? 0xc0 : 0xd3, each.step, is_nil ? 0 : 8);
        }
        write_rows(frame, windows.size());
    }

    void write_traced(int64_t start_ns, int64_t end_ns) {
        collector_frame frame = start_rows("traced", 3, 0);
        collector_put_list(&frame, "time_ns", 1), collector_put_tag(&frame, 0xd3, start_ns, 8);
        collector_put_list(&frame, "duration_ns", 1), collector_put_tag(&frame, 0xd3, end_ns - start_ns, 8);
        collector_put_list(&frame, "tracer", 1), collector_put_string(&frame, "cupti");
        write_rows(frame, 1);
    }

    // For tasks that CUPTI never gave us.
    void count_lost(uint64_t tasks) {
        if (!tasks) return;
        count(COLLECTOR_SPANS_DROPPED, tasks);
        write_fact("lost kernels", std::to_string(tasks));
    }

    // For the black box, unless it has been told the same. Each fact replaces the one before.
    void write_overdue(const std::vector<Launch>& launches) {
        std::string json;
        for (size_t at = 0; at < std::min(launches.size(), kMostOverdue); at++) {
            const Launch& each = launches[at];
            json += (at ? ", [" : "[") + std::to_string(each.label) + ", " + std::to_string(each.step) + ", " +
                    std::to_string(each.site ? int64_t{each.site} : kNone) + "]";
        }
        json = "[" + std::to_string(launches.size()) + ", [" + json + "]]";
        if (json != overdue_) write_fact("overdue launches", overdue_ = json);
    }

    // How far the ring of packets is written, and whether the service has stored it up to there.
    uint64_t head() { return __atomic_load_n(collector_head(&lane_, COLLECTOR_PACKETS), __ATOMIC_RELAXED); }
    bool is_stored(uint64_t head) { return collector_tail(&lane_, COLLECTOR_PACKETS) >= head; }

  private:
    static constexpr size_t kBatch = 4096, kMostNames = 100'000, kMostPairs = 200'000, kMostOverdue = 32;
    static constexpr size_t kMostConfigs = 20'000;
    static constexpr uint8_t kInRange = 2, kUnfinished = 4;  // flags of a span

    struct Columns {
        int64_t start_ns[kBatch], duration_ns[kBatch], stream[kBatch], task[kBatch], blocks[kBatch];
        int64_t parent[kBatch], step[kBatch], launch_ns[kBatch];
        int32_t label[kBatch], device[kBatch], site[kBatch];
        uint8_t flags[kBatch];
    };

    // All that decides a task's label.
    struct Launched {
        uint32_t named;
        int32_t launcher;
        Config config;

        bool operator==(const Launched& other) const { return !memcmp(this, &other, sizeof other); }
    };

    struct Hash {
        size_t operator()(const Launched& key) const {
            return std::hash<std::string_view>{}({reinterpret_cast<const char*>(&key), sizeof key});
        }
    };

    uint32_t name_label(const char* name, const char* kind) {
        if (const auto found = named_.find(name); found != named_.end()) return found->second;
        if (named_.size() >= kMostNames) return too_many_;
        // Without its prefix, a short name such as `f` would be taken for a type.
        char* const plain = strncmp(name, "_Z", 2) ? nullptr : abi::__cxa_demangle(name, nullptr, nullptr, nullptr);
        const uint32_t id = add_label(plain ? plain : name, kind);
        free(plain);
        return named_[names_.emplace_back(name)] = id;
    }

    // The service puts its texts together, so a long name is sent once however many shapes it has.
    uint32_t add_task_label(const Launched& key) {
        const auto& [named, launcher, config] = key;
        const uint32_t id = collector_new_label_id(&lane_, lanes_, index_);
        unsigned char bytes[160];
        collector_frame frame = collector_start_frame(bytes, sizeof bytes, "labels", 3);
        collector_put_list(&frame, "labels", 0);
        collector_put_list(&frame, "tasks", 1), collector_put_tag(&frame, 0x93, 0, 0);
        collector_put_tag(&frame, 0xce, id, 4), collector_put_tag(&frame, 0xce, named, 4);
        collector_put_tag(&frame, 0xd2, static_cast<uint32_t>(launcher), 4);
        collector_put_list(&frame, "configs", 1), collector_put_tag(&frame, 0x98, 0, 0);
        collector_put_tag(&frame, 0xce, id, 4);
        for (const int32_t each : config) collector_put_tag(&frame, 0xd2, static_cast<uint32_t>(each), 4);
        return id <= COLLECTOR_MAX_LABEL_ID && write(COLLECTOR_LABELS, frame) ? id : named;
    }

    // `data_bytes` need not count the few keys and numbers of a frame.
    collector_frame start_frame(const char* type, size_t fields, size_t data_bytes) {
        frame_.resize(std::max(frame_.size(), data_bytes + 1024));
        return collector_start_frame(frame_.data(), frame_.size(), type, fields);
    }

    collector_frame start_rows(const char* table, size_t columns, size_t data_bytes) {
        collector_frame frame = start_frame("rows", 2, data_bytes);
        collector_put_text(&frame, "table", table);
        collector_put_string(&frame, "columns"), collector_put_map(&frame, columns);
        return frame;
    }

    void write_fact(const char* name, const std::string& value) {
        collector_frame frame = start_rows("facts", 2, value.size());
        collector_put_list(&frame, "name", 1), collector_put_string(&frame, name);
        collector_put_list(&frame, "value", 1), collector_put_string(&frame, value.c_str());
        write_rows(frame, 1);
    }

    void write_rows(collector_frame& frame, size_t rows) {
        if (!write(COLLECTOR_PACKETS, frame)) count(COLLECTOR_ROWS_DROPPED, rows);
    }

    bool write(int region, collector_frame& frame) {
        const collector_piece piece{frame.data, frame.size};
        return collector_end_frame(&frame, 0) && collector_write(&lane_, region, &piece, 1);
    }

    void count(int counter, uint64_t more) { __atomic_fetch_add(&lane_.words[counter], more, __ATOMIC_RELAXED); }

    collector_lane lane_;
    const uint32_t lanes_, index_;
    uint32_t too_many_ = 0;
    std::string overdue_ = "[0, []]";  // their count, and the label, step and site of the first
    std::deque<std::string> names_;
    std::unordered_map<std::string_view, uint32_t> named_;
    std::unordered_map<Launched, uint32_t, Hash> launched_;
    const std::unique_ptr<Columns> columns_{new Columns};
    size_t count_ = 0;
    std::vector<unsigned char> frame_;
};

}  // namespace collector::cupti
