/* Multiply-adds on registers alone, in enough independent chains to fill every unit. */

#if defined(__AVX512F__)
#define LANES 16
#define CHAINS 24
#elif defined(__AVX__)
#define LANES 8
#define CHAINS 12
#else
#define LANES 4
#define CHAINS 24
#endif

typedef float vector __attribute__((vector_size(4 * LANES)));

/* Makes `count` of them, to within one round. */
float multiply_add(long count, float factor) {
    vector sums[CHAINS], factors = (vector){0} + factor;
    for (int i = 0; i < CHAINS; i++) sums[i] = factors + (float)i;
    for (long round = 0; round < count / (LANES * CHAINS); round++) {
#pragma GCC unroll 24
        for (int i = 0; i < CHAINS; i++) sums[i] = sums[i] * factors + factors;
    }
    float total = 0;
    for (int i = 0; i < CHAINS; i++)
        for (int lane = 0; lane < LANES; lane++) total += sums[i][lane];
    return total;
}
