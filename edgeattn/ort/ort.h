// The little of onnxruntime's C interface that the bridge uses. Its wheel ships no header.
// The interface is a table of functions that only ever grows, so a slot's number is for good.
// tests/ort/test_ort_header.py holds each number and offset here against the real header.
#ifndef EDGEATTN_ORT_H
#define EDGEATTN_ORT_H

#include <stddef.h>
#include <stdint.h>

enum { ORT_TABLE_VERSION = 17, ORT_OP_VERSION = 16 };
enum { ORT_TYPE_FLOAT = 1, ORT_TYPE_INT64 = 7, ORT_TYPE_BOOL = 9 };
enum { ORT_CODE_FAIL = 1 };
enum { ORT_PORT_REQUIRED = 0, ORT_PORT_OPTIONAL = 1 };
enum { ORT_MEMORY_DEFAULT = 0 };

typedef struct ort_failure *ort_status; // NULL for success
typedef void (*ort_function)(void);

// X(slot, name, result, parameters)
#define ORT_FUNCTIONS(X)                                                                                     \
    X(0, CreateStatus, ort_status, (int code, const char *message))                                          \
    X(26, CreateCustomOpDomain, ort_status, (const char *name, void **domain))                               \
    X(27, CustomOpDomain_Add, ort_status, (void *domain, const void *op))                                    \
    X(28, AddCustomOpDomain, ort_status, (void *options, void *domain))                                      \
    X(51, GetTensorMutableData, ort_status, (const void *value, void **data))                                \
    X(60, GetTensorElementType, ort_status, (const void *shape, int *type))                                  \
    X(61, GetDimensionsCount, ort_status, (const void *shape, size_t *rank))                                 \
    X(62, GetDimensions, ort_status, (const void *shape, int64_t *sizes, size_t rank))                       \
    X(65, GetTensorTypeAndShape, ort_status, (const void *value, void **shape))                              \
    X(86, KernelInfoGetAttribute_int64, ort_status, (const void *info, const char *name, int64_t *number))   \
    X(90, KernelContext_GetInput, ort_status, (const void *context, size_t index, const void **value))       \
    X(91, KernelContext_GetOutput, ort_status,                                                               \
      (void *context, size_t index, const int64_t *sizes, size_t rank, void **value))                        \
    X(93, ReleaseStatus, void, (ort_status status))                                                          \
    X(99, ReleaseTensorTypeAndShapeInfo, void, (void *shape))                                                \
    X(230, KernelInfo_GetInputCount, ort_status, (const void *info, size_t *count))                          \
    X(274, KernelContext_ParallelFor, ort_status,                                                            \
      (const void *context, void (*work)(void *, size_t), size_t total, size_t batches, void *data))

typedef struct {
    const ort_function *(*GetApi)(uint32_t version);
} ort_base;

// A custom op, as far as ORT_OP_VERSION has it.
typedef struct {
    uint32_t version;
    ort_function CreateKernel;
    const char *(*GetName)(const void *op);
    const char *(*GetExecutionProviderType)(const void *op);
    int (*GetInputType)(const void *op, size_t index);
    size_t (*GetInputTypeCount)(const void *op);
    int (*GetOutputType)(const void *op, size_t index);
    size_t (*GetOutputTypeCount)(const void *op);
    ort_function KernelCompute;
    void (*KernelDestroy)(void *kernel);
    int (*GetInputCharacteristic)(const void *op, size_t index);
    int (*GetOutputCharacteristic)(const void *op, size_t index);
    int (*GetInputMemoryType)(const void *op, size_t index);
    ort_function GetVariadicInputMinArity;
    ort_function GetVariadicInputHomogeneity;
    ort_function GetVariadicOutputMinArity;
    ort_function GetVariadicOutputHomogeneity;
    ort_status (*CreateKernelV2)(const void *op, const void *api, const void *info, void **kernel);
    ort_status (*KernelComputeV2)(void *kernel, void *context);
} ort_op;

#endif
