// Joins the job's calls, which callbacks show at once, with CUPTI's records, which come late.
#pragma once

#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>
#include <limits>
#include <mutex>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "abi.h"
#include "writer.h"

namespace collector::cupti {

inline int64_t clock_ns(clockid_t clock = CLOCK_MONOTONIC) {
    timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec * 1'000'000'000LL + time.tv_nsec;
}

// What a call of the runtime or the driver does.
enum class Role : uint8_t { kOther, kLaunches, kCopies, kWaits };

inline Role role_of(std::string_view function) {
    const auto has = [&](const char* word) { return function.find(word) != function.npos; };
    if (has("Launch") && (has("Kernel") || has("GraphLaunch"))) return Role::kLaunches;
    if (has("Graph")) return Role::kOther;  // it only describes a node
    if (has("Memcpy") || has("Memset")) return Role::kCopies;
    // The allocator's calls hold the host up as well. The runtime's names end in a version.
    const std::string_view name = function.substr(0, function.find('_'));
    for (const char* each : {"cudaMalloc", "cudaFree", "cuMemCreate", "cuMemMap", "cuMemSetAccess", "cuMemUnmap",
                             "cuMemRelease"})
        if (name == each) return Role::kWaits;
    return has("Synchronize") ? Role::kWaits : Role::kOther;
}

// The outermost call that a thread is in. The runtime's calls have others inside them.
struct OpenCall {
    uint64_t era = 0;  // in which it began. A call that was cut by a switch has no end
    uint32_t domain = 0, id = 0, correlation = 0;
    int64_t span = kNone;
    Launch call, launch;  // as its own span has it, and as its tasks do
    bool is_captured = false;
};

class Tracer {
  public:
    static constexpr uint32_t kMostCallbacks = 2048;  // of one domain

    Tracer(const Functions& cupti, void* memory, const collector_geometry* geometry, uint32_t lane,
           collector_describe_caller describe)
        : cupti_(cupti), describe_(describe), writer_(memory, geometry, lane) {}

    std::array<std::array<Role, kMostCallbacks>, kResource> roles{};  // by domain and id

    // The job's threads call the next three, with no lock.

    void enter(uint32_t domain, uint32_t id, const Call& call) {
        OpenCall& open = open_call;
        if (is_open(open)) {
            if (call.correlation != open.correlation) launches_.add_inner(call.correlation, open.correlation);
            return;
        }
        const Role role = roles[domain][id];
        collector_caller caller{kNone, kNone, 0, 0, false};
        const int64_t span = describe_ ? describe_(&caller, role == Role::kWaits) : kNone;
        open = {era_, domain, id, call.correlation, span, {}, {}};
        open.call = {clock_ns(), step_.load(std::memory_order_relaxed), caller.span, caller.label, caller.site,
                     periods_.current(), caller.is_in_range, role == Role::kLaunches};
        open.launch = open.call;
        if (open.span != kNone) open.launch.parent = open.span;
        if (role != Role::kWaits) launches_.add(call.correlation, open.launch);
        if (open.call.is_awaited) periods_.await(open.call.period, 1);
        active_ns_.store(open.call.time_ns, std::memory_order_relaxed);
    }

    void leave(uint32_t domain, uint32_t id, const Call& call) {
        OpenCall& open = open_call;
        if (!is_open(open) || open.domain != domain || open.id != id) return;
        open.era = 0;
        const bool has_failed = call.result && *call.result;
        if (open.call.is_awaited && (has_failed || open.is_captured)) {
            periods_.await(open.call.period, -1);
            if (Launch* const launch = launches_.find(open.correlation)) launch->is_awaited = false;
        }
        if (open.span == kNone) return;
        std::atomic<uint32_t>& label = call_labels_[domain][id];
        if (!label) label = writer_.add_label(call.function, "api");
        thread_local const uint32_t thread = static_cast<uint32_t>(syscall(SYS_gettid));
        writer_.write_call(label, open.span, open.call, clock_ns(), thread);
    }

    // A capture makes a node in place of each launch. Instantiating a graph clones its nodes.
    void note_node(uint32_t id, const GraphEvent& event) {
        uint64_t node = 0, original = 0;
        if (cupti_.node_id(event.node, &node) != kSuccess) return;
        if (id == kNodeCloned) {
            if (cupti_.node_id(event.original_node, &original) != kSuccess) return;
            if (const auto origin = nodes_.find(original)) nodes_.add(node, *origin);
            return;
        }
        // Nodes are also made by hand, and by instantiating. Those tell of no operator.
        if (!is_open(open_call)) return;
        nodes_.add(node, {open_call.launch.label, open_call.launch.site});
        open_call.is_captured = true;
    }

    // The rest take the lock, and never call a function of CUPTI's that may wait.

    void read(uint8_t* buffer, size_t valid_bytes) {
        const std::lock_guard lock(mutex_);
        now_ns_ = clock_ns();
        epoch_offset_ns_ = epoch_offset_ns();
        for (uint32_t* record = nullptr; valid_bytes && cupti_.next_record(buffer, valid_bytes, &record) == kSuccess;)
            read_record(record);
    }

    void set(int64_t step, bool is_on) {
        const std::lock_guard lock(mutex_);
        if (step == step_ && is_on == is_on_) return;
        const int64_t now_ns = clock_ns();
        has_steps_ |= step != kNone;
        is_partial_ = step == step_;
        periods_.begin(now_ns, step, is_on, !has_steps_);
        if (is_on_ && !is_on) writer_.write_traced(traced_ns_, now_ns);
        if (!is_on_) traced_ns_ = now_ns, era_ = ++eras_;
        step_ = step, is_on_ = is_on;
    }

    void end_step() {
        const std::lock_guard lock(mutex_);
        periods_.begin(clock_ns(), step_, is_on_, !is_partial_);
        is_partial_ = true;
    }

    void void_steps() {
        const std::lock_guard lock(mutex_);
        periods_.void_all();
    }

    // After each flush: hands over what has arrived. With `is_last`, nothing more will.
    void write(size_t dropped, bool is_last) {
        const std::lock_guard lock(mutex_);
        const int64_t now_ns = clock_ns();
        if (!writer_.write_tasks() || dropped) periods_.note_loss();
        if (is_on_ && !has_steps_ && (is_last || now_ns - periods_.began_ns() >= kIntervalNs))
            periods_.begin(now_ns, kNone, true, true);
        if (is_on_ && (is_last || now_ns - traced_ns_ >= kIntervalNs))
            writer_.write_traced(std::exchange(traced_ns_, now_ns), now_ns);
        windows_.clear();
        writer_.count_lost(dropped + periods_.take(now_ns, is_last, windows_));
        writer_.write_windows(windows_);
    }

    bool awaits_kernels() {
        const std::lock_guard lock(mutex_);
        return periods_.awaits_any();
    }

    // Names the launches that have had no kernel for that long, so that the report of a hang does
    // not depend on CUPTI giving up the record of a kernel that still runs.
    void write_overdue(int64_t age_ns) {
        const std::lock_guard lock(mutex_);
        const int64_t now_ns = clock_ns();
        std::vector<Launch> overdue;
        if (periods_.awaits_any(now_ns - age_ns)) {
            if (now_ns - searched_ns_ < age_ns / 4) return;  // a search takes about a millisecond
            searched_ns_ = now_ns;
            for (const Launch& each : launches_.awaited(now_ns - age_ns))
                if (periods_.awaits(each.period)) overdue.push_back(each);
        }
        writer_.write_overdue(overdue);
    }

    // Since the job last made a call or a task last arrived. Records of CUPTI's own overhead are no
    // sign of life, as our flushes can cause them.
    int64_t quiet_ns() const { return clock_ns() - active_ns_.load(std::memory_order_relaxed); }

    Writer& writer() { return writer_; }

  private:
    static constexpr int64_t kIntervalNs = 1'000'000'000;  // of a row about time without steps

    static inline std::atomic<uint64_t> eras_{0};
    static inline thread_local OpenCall open_call;

    bool is_open(const OpenCall& call) const { return call.era == era_.load(std::memory_order_relaxed); }

    // The least delayed of a few readings, as a thread may be held up between two clocks.
    static int64_t epoch_offset_ns() {
        int64_t offset_ns = 0, least_ns = std::numeric_limits<int64_t>::max();
        for (int tries = 0; tries < 3; tries++) {
            const int64_t before = clock_ns(), epoch = clock_ns(CLOCK_REALTIME), took = clock_ns() - before;
            if (took < least_ns) least_ns = took, offset_ns = epoch - before - took / 2;
        }
        return offset_ns;
    }

    template <size_t size>
    static const char* word(const char* const (&words)[size], size_t number) {
        return words[number < size ? number : 0];
    }

    // Copies and fills are named as torch.profiler names them.
    static constexpr const char* kDirections[] = {"<unknown>", "HtoD", "DtoH", "HtoA", "AtoH", "AtoA",
                                                  "AtoD",      "DtoA", "DtoD", "HtoH", "PtoP"};
    static constexpr const char* kMemories[] = {"Unknown", "Pageable", "Pinned",        "Device",
                                                "Array",   "Managed",  "Device Static", "Managed Static"};

    void read_record(const uint32_t* record) {
        if (*record == kKernel) {
            const auto& kernel = *reinterpret_cast<const KernelRecord*>(record);
            const int32_t *grid = kernel.grid, *block = kernel.block;
            const Config config{grid[0], grid[1], grid[2], block[0], block[1], block[2], kernel.registers};
            add_task(kernel, kernel.name ? kernel.name : "", "kernel", int64_t{grid[0]} * grid[1] * grid[2], config);
        } else if (*record == kCopy) {
            add_copy(*reinterpret_cast<const CopyRecord*>(record));
        } else if (*record == kPeerCopy) {
            add_copy(*reinterpret_cast<const PeerCopyRecord*>(record));
        } else if (*record == kFill) {
            const auto& fill = *reinterpret_cast<const FillRecord*>(record);
            text_.assign("Memset (").append(word(kMemories, fill.memory)).append(")");
            add_task(fill, text_.c_str(), "memset", kNone);
        } else if (*record == kOverhead) {
            add_overhead(*reinterpret_cast<const OverheadRecord*>(record));
        }
    }

    template <class Record>
    void add_copy(const Record& copy) {
        text_.assign("Memcpy ").append(word(kDirections, copy.direction)).append(" (");
        text_.append(word(kMemories, copy.source)).append(" -> ").append(word(kMemories, copy.destination));
        add_task(copy, text_.append(")").c_str(), "memcpy", kNone);
    }

    template <class Record>
    void add_task(const Record& record, const char* name, const char* kind, int64_t blocks, const Config& config = {}) {
        active_ns_.store(now_ns_, std::memory_order_relaxed);
        Launch* const seen = launches_.find(record.correlation);
        Launch launch = seen ? *seen : Launch{};
        if (record.node) {
            // A graph that we did not see captured has the line that replays it, and no operator.
            const auto origin = nodes_.find(record.node);
            launch.label = origin ? origin->label : kNone;
            if (origin && origin->site) launch.site = origin->site;
        }
        const bool is_finished = record.times.start && record.times.end >= record.times.start;
        int64_t start_ns = static_cast<int64_t>(record.times.start) - epoch_offset_ns_;
        int64_t end_ns = static_cast<int64_t>(record.times.end) - epoch_offset_ns_;
        if (!record.times.start) start_ns = seen ? launch.time_ns : now_ns_;
        if (!is_finished) end_ns = std::max(now_ns_, start_ns);
        if (seen) periods_.add_task(*seen, start_ns, end_ns, is_finished);
        if (!seen) launch.step = periods_.step_at(start_ns);
        const Task task{writer_.task_label(name, kind, launch.label, config), start_ns, end_ns - start_ns,
                        static_cast<int32_t>(record.place.device), record.place.stream, record.correlation,
                        blocks, is_finished};
        if (!writer_.add(task, launch)) periods_.note_loss();
    }

    // A launch's wait for room in the queue is a wait for the device, and no work of the host's.
    void add_overhead(const OverheadRecord& overhead) {
        if (overhead.what != kCommandBufferFull || overhead.times.end < overhead.times.start) return;
        if (!full_queue_) full_queue_ = writer_.add_label("Command Buffer Full", "api");
        const int64_t start_ns = static_cast<int64_t>(overhead.times.start) - epoch_offset_ns_;
        const int64_t duration_ns = static_cast<int64_t>(overhead.times.end - overhead.times.start);
        Launch launch;
        launch.step = periods_.step_at(start_ns);
        if (!writer_.add({full_queue_, start_ns, duration_ns, kNone, kNone, kNone, kNone, true}, launch))
            periods_.note_loss();
    }

    const Functions& cupti_;
    const collector_describe_caller describe_;
    std::atomic<uint64_t> era_{++eras_};  // a new one begins whenever it is switched on
    Writer writer_;
    Launches launches_;
    GraphNodes nodes_;
    Periods periods_;
    std::array<std::array<std::atomic<uint32_t>, kMostCallbacks>, kResource> call_labels_{};
    std::atomic<int64_t> step_{kNone}, active_ns_{clock_ns()};

    std::mutex mutex_;
    bool is_on_ = false, has_steps_ = false;
    bool is_partial_ = false;  // the current period is not all of its step
    int64_t traced_ns_ = 0;    // since when it has been on, and no row says so
    int64_t searched_ns_ = 0;  // for overdue launches
    int64_t now_ns_ = 0, epoch_offset_ns_ = 0;
    uint32_t full_queue_ = 0;
    std::string text_;
    std::vector<Window> windows_;
};

}  // namespace collector::cupti
