/* probe LABEL [SECONDS [MEGABYTES]]: prints what this process can really use, touches that much memory, and waits. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static const char *first_set(const char *const *names, const char *otherwise) {
    for (; *names; names++)
        if (getenv(*names)) return getenv(*names);
    return otherwise;
}
#define VARIABLE(otherwise, ...) first_set((const char *const[]){__VA_ARGS__, NULL}, otherwise)

static long long memory_limit(void) {
    char line[4096], path[4200] = "";
    long long limit = -1;
    FILE *file = fopen("/proc/self/cgroup", "r");
    while (file && fgets(line, sizeof line, file)) {
        char *found = strstr(line, ":memory:");
        if (found) snprintf(path, sizeof path, "/sys/fs/cgroup/memory%s/memory.stat", strtok(found + 8, "\n"));
    }
    file = fopen(path, "r");
    while (file && fgets(line, sizeof line, file)) sscanf(line, "hierarchical_memory_limit %lld", &limit);
    return limit;
}

int main(int argc, char **argv) {
    char host[256], device[32];
    cpu_set_t mask;

    setvbuf(stdout, NULL, _IOFBF, 4096); /* one write, so that ranks' lines do not mix */
    if (argc < 2 || gethostname(host, sizeof host) || sched_getaffinity(0, sizeof mask, &mask)) return 1;
    const char *rank = VARIABLE("0", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID");
    printf("PROBE label=%s rank=%s host=%s threads=%s", argv[1], rank, host, VARIABLE("0", "OMP_NUM_THREADS"));
    printf(" places=%s named=%s", VARIABLE("", "OMP_PLACES"), VARIABLE("", "CUDA_VISIBLE_DEVICES"));
    printf(" megabytes=%lld cpus=", memory_limit() >> 20);
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++)
        if (CPU_ISSET(cpu, &mask)) printf("%d,", cpu);
    printf(" open=");
    for (int gpu = 0; gpu < 4; gpu++) { /* there is no driver, so ENXIO is as far as a permitted open gets */
        snprintf(device, sizeof device, "/dev/nvidia%d", gpu);
        if (open(device, O_RDWR) >= 0 || errno == ENXIO) printf("%d,", gpu);
    }
    printf("\n");
    fflush(stdout);
    size_t size = argc > 3 ? (size_t)atoi(argv[3]) << 20 : 0;
    volatile char *memory = malloc(size);
    for (size_t at = 0; at < size; at += 4096) memory[at] = 1;
    return argc > 2 ? sleep(atoi(argv[2])) : 0;
}
