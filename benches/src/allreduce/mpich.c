/* One rank of `fabric-bench allreduce` on MPICH. It mirrors rank.rs.
 * Usage: mpich COUNT WARMUP ITERS. Rank 0 prints the nanoseconds that the timed calls took.
 * It then waits to be ended, because MPICH 4.0's MPI_Finalize can deadlock on UCX's tcp. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

static long long now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

int main(int argc, char **argv) {
    int rank, size;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    if (argc != 4)
        MPI_Abort(MPI_COMM_WORLD, 2);
    int count = atoi(argv[1]);
    long long warmup = atoll(argv[2]), iters = atoll(argv[3]), elapsed = 0;
    double *data = malloc(count * sizeof *data);
    if (!data) {
        fprintf(stderr, "out of memory\n");
        MPI_Abort(MPI_COMM_WORLD, 1);
    }

    for (long long round = 0; round < warmup + iters; round++) {
        for (int at = 0; at < count; at++)
            data[at] = (double)at + rank;
        long long start = now();
        MPI_Allreduce(MPI_IN_PLACE, data, count, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
        if (round >= warmup)
            elapsed += now() - start;
    }
    for (int at = 0; at < count; at++) {
        if (data[at] != (double)at * size + size * (size - 1) / 2) {
            fprintf(stderr, "element %d is wrong\n", at);
            MPI_Abort(MPI_COMM_WORLD, 1);
        }
    }
    /* The figure also says that every rank has checked its sums. */
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == 0) {
        printf("%lld\n", elapsed);
        fflush(stdout);
    }
    for (;;)
        pause();
}
