/* The machine's limits, on one core: multiply-adds on registers alone, and reads of memory alone. */
#include <stddef.h>

#if defined(__AVX512F__)
#define BYTES 64
#elif defined(__AVX__)
#define BYTES 32
#else
#define BYTES 16
#endif
#define CHAINS 12
#define STREAMS 4

typedef float vector __attribute__((vector_size(BYTES), aligned(4)));

/* Returns the number of float32 operations done. */
double multiply_add(long steps, float *sink) {
  vector chains[CHAINS], factor = sink[0] + (vector){0}, total = {0};
  for (int c = 0; c < CHAINS; c++) chains[c] = factor + (float)c;
  for (long step = 0; step < steps; step++)
#pragma GCC unroll 12
    for (int c = 0; c < CHAINS; c++) chains[c] = chains[c] * factor + factor;
  for (int c = 0; c < CHAINS; c++) total += chains[c];
  sink[1] = total[0];
  return 2.0 * steps * CHAINS * (BYTES / sizeof(float));
}

/* Returns the number of bytes read. */
double read_memory(const vector *data, size_t bytes, long repeats, float *sink) {
  size_t length = bytes / BYTES / STREAMS;
  vector sums[STREAMS] = {{0}};
  for (long repeat = 0; repeat < repeats; repeat++)
    for (size_t i = 0; i < length; i++)
#pragma GCC unroll 4
      for (int s = 0; s < STREAMS; s++) sums[s] += data[s * length + i];
  for (int s = 0; s < STREAMS; s++) sink[1] += sums[s][0];
  return (double)repeats * length * STREAMS * BYTES;
}
