// The kernels are OpenCL C 1.2, kept to what GLSL can also read: no pointers, casts or vector literals.
// This file and the Vulkan plugin's dialect.glsl spell the few things in which the two differ.
//
// A kernel file defines Args, lists its memory, and then has one body, run by groups of THREADS:
//
//     #define BUFFERS(reads, writes) reads(0, float, x) writes(1, float, y)
//     #define LOCALS(array) array(float, tile, THREADS)
//     DECLARE
//     float twice(BOUND int i) { return 2 * x[i]; }    // BOUND and PASS hand on the memory and `args`
//     KERNEL { y[THREAD] = twice(PASS THREAD); }

#define CONSTANT(id, name)  // an int that the host fixes when it builds the kernel
#define DERIVED(name, value) enum { name = value };  // a size that INOUT can take
#define STRUCT(name) typedef struct name name; struct name
#define INOUT(type, name, size) type *name
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")

#define THREAD ((int)get_local_id(0))
#define GROUP(axis) ((int)get_group_id(axis))
#define SYNC() barrier(CLK_LOCAL_MEM_FENCE)
#define SYNC_ALL() barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)
// For a whole group that has nothing to do. PoCL miscompiles a return before a barrier, so it goes on.
#define MAY_RETURN_IF(idle)

#define READS_(binding, type, name) global const type *restrict name,
#define WRITES_(binding, type, name) global type *restrict name,
// Without restrict, which Oclgrind cannot take in a function that is inlined.
#define READ_POINTER_(binding, type, name) global const type *name,
#define WRITE_POINTER_(binding, type, name) global type *name,
#define BUFFER_NAME_(binding, type, name) name,
#define LOCAL_(type, name, size) local type name[size] __attribute__((aligned(16)));
#define LOCAL_POINTER_(type, name, size) local type *name,
#define LOCAL_NAME_(type, name, size) name,
#define PARAMETERS_ BUFFERS(READ_POINTER_, WRITE_POINTER_) LOCALS(LOCAL_POINTER_) const Args args
#define NAMES_ BUFFERS(BUFFER_NAME_, BUFFER_NAME_) LOCALS(LOCAL_NAME_) args

#define DECLARE
#define BOUND PARAMETERS_,
#define PASS NAMES_,
#define INLINE static inline __attribute__((always_inline))
#define KERNEL                                                       \
    INLINE void body(PARAMETERS_);                                   \
    kernel __attribute__((reqd_work_group_size(THREADS, 1, 1)))      \
    void run(BUFFERS(READS_, WRITES_) const Args args) {             \
        LOCALS(LOCAL_)                                               \
        body(NAMES_);                                                \
    }                                                                \
    INLINE void body(PARAMETERS_)

#define make_float2(x, y) ((float2)(x, y))
#define make_float4(x, y, z, w) ((float4)(x, y, z, w))
#define make_int4(x, y, z, w) ((int4)(x, y, z, w))
#define make_uint2(x, y) ((uint2)(x, y))
#define make_uint4(x, y, z, w) ((uint4)(x, y, z, w))
#define splat4(x) ((float4)(x))
#define atomic_raise(place, value) atomic_max(&(place), value)

INLINE float4 unpack_bytes(uint word) { return convert_float4(as_char4(word)); }
INLINE uint pack_bytes(int4 x) { return as_uint(convert_char4(x)); }
INLINE float4 unpack_halves(uint2 words) { return vload_half4(0, (const private half *)&words); }
INLINE uint2 pack_halves(float4 x) {
    uint2 words;
    vstore_half4_rte(x, 0, (private half *)&words);
    return words;
}

#if FP16
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
#define splat_half2(x) ((half2)((half)(x)))
#endif

#if INTEGER_DOT
#ifdef cl_khr_integer_dot_product
INLINE int dot_bytes(uint a, uint b) { return dot_4x8packed_ss_int(a, b); }
#else
#pragma OPENCL EXTENSION cl_arm_integer_dot_product_int8 : enable
INLINE int dot_bytes(uint a, uint b) { return arm_dot(as_char4(a), as_char4(b)); }
#endif
#endif

#if MIXED_DOT  // `a` has signed bytes, and `b` unsigned ones
INLINE int dot_mixed_bytes(uint a, uint b) { return dot_4x8packed_su_int(a, b); }
#endif
