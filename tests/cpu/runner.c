/* Runs a compiled program on two threads, on a memory image that is read from stdin and written back to stdout.

   The image is 64-bit words: its own size in bytes, the number of buffers, the bytes of local memory for a thread, and
   for each buffer its offset and whether that counts from the thread's local memory instead of from the image. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

int64_t program(int64_t *addresses, void *pool, void *locals, int64_t local_bytes);
void run(void);
void prepare(void *pool);
void add_worker(void *pool);

static _Alignas(128) int64_t pool[1024];

int main(void) {
    int64_t size;
    if (fread(&size, 8, 1, stdin) != 1) return 1;
    int64_t *image = malloc(size);
    if (fread(image + 1, size - 8, 1, stdin) != 1) return 1;
    int64_t count = image[1], local_bytes = image[2], *addresses = (int64_t *)calloc(count + 2, 8) + 2;
    for (int64_t n = 0; n < count; n++) addresses[n] = image[3 + 2 * n] + (image[4 + 2 * n] ? 0 : (int64_t)image);

    pool[RUN / 8] = (int64_t)run;
    pool[THREADS / 8] = 2;
    prepare(pool);
    add_worker(pool);

    if (program(addresses, pool, malloc(2 * local_bytes), local_bytes)) return 2;
    return fwrite(image, size, 1, stdout) != 1;
}
