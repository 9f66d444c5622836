/* One rank of `fabric-bench allreduce` on MPICH. It mirrors rank.rs.
 * Usage: mpich COLLECTIVE COUNT WARMUP ITERS.
 * Rank 0 prints the nanoseconds that the timed calls took on the slowest rank.
 * It then waits to be ended, because MPICH 4.0's MPI_Finalize can deadlock on UCX's tcp. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { ALLREDUCE, BROADCAST, ALLGATHER, REDUCE_SCATTER, ALLTOALL };
static const char *const names[] = {"allreduce", "broadcast", "allgather", "reduce-scatter", "alltoall"};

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
    if (argc != 5)
        MPI_Abort(MPI_COMM_WORLD, 2);
    int collective = ALLREDUCE, count = atoi(argv[2]), share = count / size;
    while (collective < ALLTOALL && strcmp(argv[1], names[collective]))
        collective++;
    long long warmup = atoll(argv[3]), iters = atoll(argv[4]), elapsed = 0;
    double *data = malloc(count * sizeof *data), *result = malloc(count * sizeof *result);
    if (!data || !result) {
        fprintf(stderr, "out of memory\n");
        MPI_Abort(MPI_COMM_WORLD, 1);
    }

    for (long long round = 0; round < warmup + iters; round++) {
        for (int at = 0; at < count; at++)
            data[at] = at + rank;
        long long start = now();
        if (collective == ALLREDUCE)
            MPI_Allreduce(MPI_IN_PLACE, data, count, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
        else if (collective == BROADCAST)
            MPI_Bcast(data, count, MPI_DOUBLE, round % size, MPI_COMM_WORLD);
        else if (collective == ALLGATHER)
            MPI_Allgather(data, share, MPI_DOUBLE, result, share, MPI_DOUBLE, MPI_COMM_WORLD);
        else if (collective == REDUCE_SCATTER)
            MPI_Reduce_scatter_block(data, result, share, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
        else
            MPI_Alltoall(data, share, MPI_DOUBLE, result, share, MPI_DOUBLE, MPI_COMM_WORLD);
        if (round >= warmup)
            elapsed += now() - start;
    }
    for (long long at = 0; at < (collective == REDUCE_SCATTER ? share : count); at++) {
        long long own = (long long)rank * share, ranks = size * (size - 1LL) / 2;
        long long expected = collective == ALLREDUCE        ? at * size + ranks
                             : collective == BROADCAST      ? at + (warmup + iters - 1) % size
                             : collective == ALLGATHER      ? at % share + at / share
                             : collective == REDUCE_SCATTER ? (own + at) * size + ranks
                                                            : own + at % share + at / share;
        if ((collective <= BROADCAST ? data : result)[at] != expected) {
            fprintf(stderr, "element %lld is wrong\n", at);
            MPI_Abort(MPI_COMM_WORLD, 1);
        }
    }
    /* The figure also says that every rank has checked its result. */
    MPI_Allreduce(MPI_IN_PLACE, &elapsed, 1, MPI_LONG_LONG, MPI_MAX, MPI_COMM_WORLD);
    if (rank == 0) {
        printf("%lld\n", elapsed);
        fflush(stdout);
    }
    for (;;)
        pause();
}
