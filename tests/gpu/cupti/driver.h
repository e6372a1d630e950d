// What a pretend device tells the stand-in for CUPTI, as the real driver tells the real one.
#pragma once

#include <cstdint>

enum class Api { kLaunch, kGraphLaunch, kCopy, kSynchronize, kFree };

struct Driver {
    // A call of the runtime, with the driver's inside it.
    void (*enter)(Api);
    void (*leave)(Api, int result);
    // Inside a call. Times count from the epoch. A task with no name is a copy.
    void (*task)(const char* name, int device, int stream, int64_t start_ns, int64_t end_ns, uint64_t node);
    void (*full_queue)(int64_t start_ns, int64_t end_ns);
    // A node is made by a capture, or with an `original` by instantiating a graph.
    uint64_t (*new_node)(uint64_t original);
    // As Kineto does at each start. It is false if another subscriber made it give CUPTI up.
    bool (*start_kineto)();
};
