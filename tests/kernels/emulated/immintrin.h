// The two AVX-512 instructions that the kernels name, as Intel's manual defines them. With this on the
// include path, any machine runs the 16-lane tiles and the bfloat16 pairs.
#pragma once

#include <math.h>
#include <stdint.h>

typedef float __m512 __attribute__((vector_size(64)));
typedef uint32_t __m512bh __attribute__((vector_size(64)));

static __attribute__((noinline, unused)) __m512 _mm512_fmadd_ps(__m512 a, __m512 b, __m512 c) {
  for (int lane = 0; lane < 16; lane++) c[lane] = fmaf(a[lane], b[lane], c[lane]);
  return c;
}

static __attribute__((noinline, unused)) __m512 _mm512_dpbf16_ps(__m512 c, __m512bh a, __m512bh b) {
  c = _mm512_fmadd_ps((__m512)(a & 0xffff0000u), (__m512)(b & 0xffff0000u), c);
  return _mm512_fmadd_ps((__m512)(a << 16), (__m512)(b << 16), c);
}
