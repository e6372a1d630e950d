// Gives each name with its shapes a label id, and sends it when it is new.
#pragma once

#include <ATen/record_function.h>

#include <atomic>
#include <memory_resource>
#include <mutex>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "inputs.h"
#include "ring.h"

namespace collector {

// As bits, which ../native.py repeats.
enum Kind : uint8_t { kOperator = 1, kRange = 2, kCommunication = 4, kModule = 8 };

struct Label {
    uint32_t id;
    Kind kind;
    bool enqueues;  // it is the operator that starts a collective
    bool runs_node = false;  // autograd's own, around one node of a backward pass
    bool runs_no_python = false;  // torch's own, so that all inside it has the same Python stack
    bool is_plumbing = false;     // it hands the operator around it to Python code
    bool sets_storage = false;
};

class Labels {
  public:
    Labels(collector_lane* lane, uint32_t lanes, uint32_t index)
        : lane_(lane), lanes_(lanes), index_(index) {
        places_.reserve(kMaxLabels + 1);  // one block, for the same reason as `arena_`
        overflow_ = add("<too many names>", "op", "", {});
    }

    // `key` stands for the name and the inputs, and `name_key` for the name alone.
    Label find(const at::RecordFunction& function, Inputs inputs, uint64_t key, uint64_t name_key) {
        const std::lock_guard lock(mutex_);
        if (known_.size() >= kMaxWithShapes && !known_.count(key)) {
            has_shed_shapes = true;  // shapes that never repeat must not crowd out the names
            key = name_key, inputs = {};
        }
        if (const auto found = known_.find(key); found != known_.end()) return found->second;

        const std::string_view name = function.name();
        const char* collective = collective_in(name);
        // ../../device/compiled_kernels.py can open only a range around a kernel of Inductor's.
        const bool is_range = function.scope() == at::RecordScope::USER_SCOPE && name.substr(0, 7) != "triton_";
        Label label{overflow_, collective ? kCommunication : is_range ? kRange : kOperator,
                    name.substr(0, 6) == "c10d::", name.substr(0, 18) == "autograd::engine::",
                    name.substr(0, 6) == "aten::", name == "PythonDispatchMode" || name == "PythonSubclass",
                    name == "aten::set_"};
        if (known_.size() >= kMaxLabels) return label;
        const char* kind = collective ? "communication" : is_range ? "range" : "op";
        label.id = add(function.name(), kind, collective ? collective : "", inputs);
        return known_[key] = label;
    }

    Label find_module(const char* path, const char* type) {
        const uint64_t key = hash_text(hash_text(0, path), type);
        const std::lock_guard lock(mutex_);
        if (const auto found = known_.find(key); found != known_.end()) return found->second;
        if (known_.size() >= kMaxLabels) return {overflow_, kModule, false};
        return known_[key] = {add(path, "module", type, {}), kModule, false};
    }

    // For tensors that are no operator's inputs. Gives -1 if there is no room.
    int32_t find_tensors(const char* name, Inputs tensors) {
        uint64_t key = hash_text(~uint64_t{0}, name);
        for (const auto& tensor : tensors) key = hash_input(key, tensor);
        const std::lock_guard lock(mutex_);
        if (const auto found = known_.find(key); found != known_.end()) return found->second.id;
        if (known_.size() >= kMaxWithShapes) return -1;
        return (known_[key] = {add(name, "op", "tensor", tensors), kOperator, false}).id;
    }

    // In the ring of labels, its frame is at this place or soon after.
    uint32_t place_of(uint32_t id) {
        const std::lock_guard lock(mutex_);
        return id / lanes_ < places_.size() ? places_[id / lanes_] : 0;
    }

    void forget() {
        const std::lock_guard lock(mutex_);
        decltype(known_)(&arena_).swap(known_);
        arena_.release();
    }

    std::atomic<bool> has_shed_shapes{false};

  private:
    static constexpr size_t kMaxWithShapes = 80'000, kMaxLabels = 100'000;

    static const char* collective_in(std::string_view name) {
        for (const std::string_view backend :
             {"gloo:", "nccl:", "rccl:", "hccl:", "xccl:", "mpi:", "ucc:"}) {
            if (name.size() > backend.size() && name.substr(0, backend.size()) == backend &&
                name[backend.size()] != ':')
                return name.data() + backend.size() + (name[backend.size()] == '_');
        }
        return nullptr;
    }

    uint32_t add(const char* name, const char* kind, const char* op_type, Inputs inputs) {
        const std::string shapes = describe(inputs, shape_text), dtypes = describe(inputs, dtype_text);
        const std::string details = details_text(name, inputs);
        const char* const texts[] = {name, kind, op_type, shapes.c_str(), dtypes.c_str(), details.c_str()};
        const uint32_t id = collector_new_label_id(lane_, lanes_, index_);
        const uint64_t place = *collector_head(lane_, COLLECTOR_LABELS);
        if (id > COLLECTOR_MAX_LABEL_ID || !collector_write_label(lane_, id, texts)) return overflow_;
        places_.resize(id / lanes_ + 1);
        places_.back() = static_cast<uint32_t>(place);
        return id;
    }

    collector_lane* const lane_;
    const uint32_t lanes_, index_;
    uint32_t overflow_ = 0;
    std::vector<uint32_t> places_;
    std::mutex mutex_;
    // One block for all entries. With ever new shapes, small ones of their own would land between
    // the job's tensors, and keep malloc from joining or returning hundreds of megabytes.
    std::pmr::monotonic_buffer_resource arena_{8 << 20};
    std::pmr::unordered_map<uint64_t, Label> known_{&arena_};
};

}  // namespace collector
