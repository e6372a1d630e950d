// The slow parts of a Kineto window, which run on a thread of ours without the GIL.
#pragma once

#include <sys/prctl.h>
#include <torch/csrc/autograd/profiler_kineto.h>

#include <exception>
#include <string>
#include <unordered_map>
#include <vector>

#include "caller_log.h"
#include "sites.h"

namespace collector {

// `EVENT` and `STACK_SAMPLE` in ../../device/records.py have the same layouts.
struct Event {
    int64_t start_ns, duration_ns, correlation;
    int64_t resource;  // a stream, or on the host a thread
    int32_t device;    // -1 on the host
    int32_t name;
};

struct StackSample {
    int64_t time_ns;
    uint32_t thread, stack;
};

struct Trace {
    std::vector<Event> events;
    std::string names;  // each ends with a zero byte
    std::string failure;
};

// Only newer releases of torch give an event's `args`, as members of a JSON object.
template <class Event>
auto arguments_of(const Event& event, int) -> decltype(event.metadataJson()) {
    return event.metadataJson();
}

template <class Event>
std::string arguments_of(const Event&, long) {
    return "";
}

// A kernel's name is followed by its launch configuration, as `Trace` in records.py says.
inline void append_config(std::string& name, const std::string& arguments) {
    for (const std::string key : {"\"grid\"", "\"block\"", "\"registers per thread\""}) {
        const size_t at = arguments.find(key);
        if (at == arguments.npos) continue;
        const size_t end = arguments.find_first_not_of(": [],0123456789", at + key.size());
        name.append("\x1f").append(arguments, at, end - at);
    }
}

// On the thread that has started Kineto.
inline Trace stop_kineto() {
    Trace trace;
    try {
        const auto result = torch::autograd::profiler::disableProfiler();
        std::unordered_map<std::string, int32_t> numbers;
        for (const auto& event : result->events()) {
            const bool is_on_host = event.deviceType() == c10::DeviceType::CPU;
            std::string name = event.name();
            if (!is_on_host) append_config(name, arguments_of(event, 0));
            const auto [named, is_new] = numbers.try_emplace(std::move(name), numbers.size());
            if (is_new) trace.names.append(named->first.c_str()).push_back('\0');
            trace.events.push_back({static_cast<int64_t>(event.startNs()), static_cast<int64_t>(event.durationNs()),
                                    static_cast<int64_t>(event.correlationId()), event.deviceResourceId(),
                                    is_on_host ? -1 : event.deviceIndex(), named->second});
        }
    } catch (const std::exception& error) {
        trace.failure = error.what();
    }
    return trace;
}

// Takes the Python stacks of the threads that are in no operator, for `length_ns` or until the log
// stops. A launch lasts only microseconds, so it samples about as often as it can.
inline size_t watch_free_threads(collector_sites* sites, StackSample* samples, size_t most, int64_t length_ns) {
    constexpr timespec kPause{0, 5'000};
    prctl(PR_SET_TIMERSLACK, 1);
    std::vector<uint32_t> threads;
    size_t count = 0;
    const int64_t until_ns = now_ns() + length_ns;
    for (; caller_log->is_on() && count < most && now_ns() < until_ns; nanosleep(&kPause, nullptr)) {
        caller_log->list_free_threads(threads);
        if (!sites) threads.clear();
        for (const uint32_t thread : threads) {
            StackSample sample{0, thread, 0};
            sample.stack = sites->stack_of_thread(sites, thread, &sample.time_ns);
            if (sample.stack && count < most) samples[count++] = sample;
        }
    }
    return count;
}

}  // namespace collector
