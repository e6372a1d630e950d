// The backward passes that are under way. On a GPU, autograd runs their nodes on a thread of its
// own, which has no span open. Those nodes belong inside the span of the thread that waits for them.
#pragma once

#include <cstdint>
#include <mutex>
#include <optional>
#include <unordered_map>

namespace collector {

class BackwardPasses {
  public:
    struct Pass {
        int64_t id;  // of the span that the caller is in
        uint32_t scope;
        int64_t failed_id = -1;  // of an operator that threw on autograd's thread
    };

    void enter(const void* caller, const Pass& pass) {
        const std::lock_guard lock(mutex_);
        passes_[caller] = pass;
    }

    // Returns its `failed_id`.
    int64_t leave(const void* caller) {
        const std::lock_guard lock(mutex_);
        const auto node = passes_.extract(caller);
        return node ? node.mapped().failed_id : -1;
    }

    // With several at once, a node does not say whose it is.
    std::optional<Pass> only() {
        const std::lock_guard lock(mutex_);
        return passes_.size() == 1 ? std::optional(passes_.begin()->second) : std::nullopt;
    }

    void note_failure(int64_t id) {
        const std::lock_guard lock(mutex_);
        if (passes_.size() == 1) passes_.begin()->second.failed_id = id;
    }

  private:
    std::mutex mutex_;
    std::unordered_map<const void*, Pass> passes_;
};

}  // namespace collector
