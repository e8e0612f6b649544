#version 450
// Lets GLSL read the kernels in kernels_cl/, whose dialect.h explains the macros. build.py puts this first.

#extension GL_GOOGLE_include_directive : require
#extension GL_EXT_control_flow_attributes : require
#ifdef FP16
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#else
#define FP16 0
#endif
#ifdef INTEGER_DOT
#extension GL_EXT_integer_dot_product : require
#else
#define INTEGER_DOT 0
#endif
#ifdef MIXED_DOT
#extension GL_EXT_integer_dot_product : require
#else
#define MIXED_DOT 0
#endif
#ifdef COOPERATIVE_MATRIX
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_KHR_shader_subgroup_basic : require
#pragma use_vulkan_memory_model
#endif

#define CONSTANT(id, name) layout(constant_id = id) const int name = 64;
#define DERIVED(name, value) const int name = value;
#define STRUCT(name) struct name
#define INOUT(type, name, size) inout type name[size]
#define UNROLL [[unroll]]
#define ROLLED [[dont_unroll]]

layout(local_size_x_id = 100) in;  // the host gives it the value of THREADS
#define THREAD int(gl_LocalInvocationID.x)
#define GROUP(axis) int(gl_WorkGroupID[axis])
#define SYNC() barrier()
#define SYNC_ALL() memoryBarrierBuffer(), barrier()
#define MAY_RETURN_IF(idle) if (idle) return;

#define READS_(index, type, name) layout(binding = index) restrict readonly buffer name##_ { type name[]; };
#define WRITES_(index, type, name) layout(binding = index) restrict buffer name##_ { type name[]; };
#define LOCAL_(type, name, size) shared type name[size];
#define DECLARE                                   \
    layout(push_constant) uniform Args_ { Args args; }; \
    BUFFERS(READS_, WRITES_) LOCALS(LOCAL_)
#define BOUND
#define PASS
#define INLINE
#define KERNEL void main()

#define half2 f16vec2
#define half4 f16vec4
#define float2 vec2
#define float4 vec4
#define int4 ivec4
#define uint2 uvec2
#define uint4 uvec4
#define make_float2 vec2
#define make_float4 vec4
#define make_int4 ivec4
#define make_uint2 uvec2
#define make_uint4 uvec4
#define splat4 vec4
#define splat_half2 f16vec2
#define convert_half4 f16vec4
#define convert_float float
#define convert_float4 vec4
#define convert_int int
#define convert_int4 ivec4
#define convert_uint4 uvec4

#define as_int floatBitsToInt
#define as_uint floatBitsToUint
#define as_uint4 floatBitsToUint
#define as_half2 unpackFloat2x16
#define as_float4 uintBitsToFloat
#define as_float(bits) uintBitsToFloat(uint(bits))

#define fmax max
#define rsqrt inversesqrt
#define rint roundEven
#define atomic_raise atomicMax
#define dot_bytes(a, b) dotPacked4x8EXT(int(a), int(b))
#define dot_mixed_bytes(a, b) dotPacked4x8EXT(int(a), uint(b))

vec4 unpack_bytes(uint word) { return vec4(ivec4(word << 24, word << 16, word << 8, word) >> 24); }

uint pack_bytes(ivec4 x) {
    uvec4 bytes = uvec4(x) & 255;
    return bytes.x | bytes.y << 8 | bytes.z << 16 | bytes.w << 24;
}

vec4 unpack_halves(uvec2 words) { return vec4(unpackHalf2x16(words.x), unpackHalf2x16(words.y)); }

// A device may round either way as it packs, so round to nearest even first.
uvec2 pack_halves(vec4 x) {
    uvec4 bits = floatBitsToUint(x);
    vec4 nearest = uintBitsToFloat((bits + 0xfff + (bits >> 13 & 1)) & ~0x1fffu);
    x = mix(x, nearest, lessThan(bits & 0x7fffffff, uvec4(0x7f800000)));
    return uvec2(packHalf2x16(x.xy), packHalf2x16(x.zw));
}
