// The launch rule for operators. It must give the answers of collector/capture/launch_rule.py.
#pragma once

#include <cstdint>
#include <mutex>

namespace collector {

class Rule {
  public:
    // A `count` of -1 is no limit.
    Rule(int64_t skip_before_match, int64_t skip, int64_t count, bool needs_range)
        : needs_range(needs_range), skip_before_match_(skip_before_match), skip_(skip), count_(count) {}

    const bool needs_range;

    // `wanted` says whether the launch passes `range` and `kernel_name`.
    bool decide(bool wanted) {
        const std::lock_guard lock(mutex_);
        if (++seen_ <= skip_before_match_ || captured_ == count_ || !wanted) return false;
        if (++matched_ <= skip_) return false;
        captured_++, running_++;
        return true;
    }

    // A captured operator has ended. Returns whether it was the last that there will be.
    bool finish() {
        const std::lock_guard lock(mutex_);
        return !--running_ && captured_ == count_;
    }

  private:
    const int64_t skip_before_match_, skip_, count_;
    int64_t seen_ = 0, matched_ = 0, captured_ = 0, running_ = 0;
    std::mutex mutex_;
};

}  // namespace collector
