// The int8 dot product. kernels.py picks a path, and trusts it only once `check_dot` has passed.

#if defined(DOT_NVIDIA)
INLINE int add_dot4(int sum, uint a, uint b) {
    int result;
    __asm__("dp4a.s32.s32 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(sum));
    return result;
}
#elif defined(DOT_AMD)
INLINE int add_dot4(int sum, uint a, uint b) { return __builtin_amdgcn_sdot4(a, b, sum, false); }
#elif defined(DOT_AMD_MIXED_SIGN)
INLINE int add_dot4(int sum, uint a, uint b) { return __builtin_amdgcn_sudot4(true, a, true, b, sum, false); }
#elif defined(DOT_KHRONOS)
INLINE int add_dot4(int sum, uint a, uint b) { return sum + dot(as_char4(a), as_char4(b)); }
#endif

// Of two vectors of `runs` * 16 signed bytes.
INLINE int dot_runs(const uint4 *a, global const uint4 *b, uint runs) {
#ifdef DOT_PLAIN
    int8 sums = 0;
#pragma unroll
    for (uint i = 0; i < runs; i++) {
        int16 products = convert_int16(as_char16(a[i])) * convert_int16(as_char16(b[i]));
        sums += products.even + products.odd;
    }
    int4 halves = sums.lo + sums.hi;
    return halves.x + halves.y + halves.z + halves.w;
#else
    int sum = 0;
#pragma unroll
    for (uint i = 0; i < runs; i++) {
        uint4 x = a[i], y = b[i];
        sum = add_dot4(add_dot4(add_dot4(add_dot4(sum, x.x, y.x), x.y, y.y), x.z, y.z), x.w, y.w);
    }
    return sum;
#endif
}
