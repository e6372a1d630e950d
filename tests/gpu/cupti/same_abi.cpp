// Compiles only if the client's own declarations agree with NVIDIA's headers.
#include <cupti.h>

#include "abi.h"

using namespace collector::cupti;

#define SAME_PLACE(ours, field, theirs, their_field)                      \
    static_assert(offsetof(ours, field) == offsetof(theirs, their_field)); \
    static_assert(sizeof(ours{}.field) == sizeof(theirs{}.their_field))
#define SAME_NUMBER(ours, theirs) static_assert(int64_t{ours} == int64_t{theirs})
#define SAME_TASK(ours, theirs)                               \
    SAME_PLACE(ours, times.start, theirs, start);             \
    SAME_PLACE(ours, times.end, theirs, end);                 \
    SAME_PLACE(ours, place.device, theirs, deviceId);         \
    SAME_PLACE(ours, place.stream, theirs, streamId);         \
    SAME_PLACE(ours, correlation, theirs, correlationId);     \
    SAME_PLACE(ours, node, theirs, graphNodeId)
#define SAME_KERNEL(theirs)                                          \
    SAME_TASK(KernelRecord, theirs);                                 \
    SAME_PLACE(KernelRecord, grid[0], theirs, gridX);                \
    SAME_PLACE(KernelRecord, grid[2], theirs, gridZ);                \
    SAME_PLACE(KernelRecord, block[0], theirs, blockX);              \
    SAME_PLACE(KernelRecord, block[2], theirs, blockZ);              \
    SAME_PLACE(KernelRecord, registers, theirs, registersPerThread); \
    SAME_PLACE(KernelRecord, name, theirs, name)
#define SAME_COPY(ours, theirs)                     \
    SAME_TASK(ours, theirs);                        \
    SAME_PLACE(ours, direction, theirs, copyKind);  \
    SAME_PLACE(ours, source, theirs, srcKind);      \
    SAME_PLACE(ours, destination, theirs, dstKind)

// The headers keep the records of earlier releases: these are those from CUDA 12.0 on.
SAME_KERNEL(CUpti_ActivityKernel9);
SAME_COPY(CopyRecord, CUpti_ActivityMemcpy5);
SAME_COPY(CopyRecord, CUpti_ActivityMemcpy6);
SAME_COPY(PeerCopyRecord, CUpti_ActivityMemcpyPtoP4);
#if CUDA_VERSION >= 13000
SAME_KERNEL(CUpti_ActivityKernel10);
#endif
SAME_TASK(FillRecord, CUpti_ActivityMemset4);
SAME_PLACE(FillRecord, memory, CUpti_ActivityMemset4, memoryKind);
SAME_PLACE(OverheadRecord, what, CUpti_ActivityOverhead3, overheadKind);
SAME_PLACE(OverheadRecord, times.start, CUpti_ActivityOverhead3, start);
SAME_PLACE(OverheadRecord, times.end, CUpti_ActivityOverhead, end);

SAME_PLACE(Call, site, CUpti_CallbackData, callbackSite);
SAME_PLACE(Call, function, CUpti_CallbackData, functionName);
SAME_PLACE(Call, result, CUpti_CallbackData, functionReturnValue);
SAME_PLACE(Call, correlation, CUpti_CallbackData, correlationId);
SAME_PLACE(ResourceEvent, graph, CUpti_ResourceData, resourceDescriptor);
SAME_PLACE(GraphEvent, node, CUpti_GraphData, node);
SAME_PLACE(GraphEvent, original_node, CUpti_GraphData, originalNode);

SAME_NUMBER(kSuccess, CUPTI_SUCCESS);
SAME_NUMBER(kUnknownError, CUPTI_ERROR_UNKNOWN);
SAME_NUMBER(kCopy, CUPTI_ACTIVITY_KIND_MEMCPY);
SAME_NUMBER(kPeerCopy, CUPTI_ACTIVITY_KIND_MEMCPY2);
SAME_NUMBER(kFill, CUPTI_ACTIVITY_KIND_MEMSET);
SAME_NUMBER(kKernel, CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL);
SAME_NUMBER(kOverhead, CUPTI_ACTIVITY_KIND_OVERHEAD);
SAME_NUMBER(kCommandBufferFull, CUPTI_ACTIVITY_OVERHEAD_COMMAND_BUFFER_FULL);
SAME_NUMBER(kDriver, CUPTI_CB_DOMAIN_DRIVER_API);
SAME_NUMBER(kRuntime, CUPTI_CB_DOMAIN_RUNTIME_API);
SAME_NUMBER(kResource, CUPTI_CB_DOMAIN_RESOURCE);
SAME_NUMBER(kNodeCreated, CUPTI_CBID_RESOURCE_GRAPHNODE_CREATED);
SAME_NUMBER(kNodeCloned, CUPTI_CBID_RESOURCE_GRAPHNODE_CLONED);
SAME_NUMBER(kForced, CUPTI_ACTIVITY_FLAG_FLUSH_FORCED);
SAME_NUMBER(kEnter, CUPTI_API_ENTER);
