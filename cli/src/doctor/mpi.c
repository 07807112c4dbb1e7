/* Usage: burn pair|all SECONDS RANKS
   Ping-pong between two ranks, or all-to-all among any number. Prints the rates as JSON. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SMALL = 8, LARGE = 1 << 20, EACH = 1 << 16, BATCH = 20 };

static int rank, size;
static char *out, *in;

static void ping_pong(int bytes) {
    if (rank == 0) MPI_Send(out, bytes, MPI_CHAR, 1, 0, MPI_COMM_WORLD);
    MPI_Recv(in, bytes, MPI_CHAR, 1 - rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    if (rank == 1) MPI_Send(in, bytes, MPI_CHAR, 0, 0, MPI_COMM_WORLD);
}

static void all_to_all(int bytes) {
    MPI_Alltoall(out, bytes, MPI_CHAR, in, bytes, MPI_CHAR, MPI_COMM_WORLD);
}

/* Rounds a second. The first rank's clock says when to stop. */
static double rate(void (*round)(int), int bytes, double seconds) {
    round(bytes);
    double start = MPI_Wtime(), rounds = 0;
    int more = 1;
    while (more) {
        memset(in, 0, bytes);
        for (int i = 0; i < BATCH; i++) round(bytes);
        if (memcmp(in, out, bytes) != 0) {
            fprintf(stderr, "bytes arrived changed; suspect the hardware\n");
            MPI_Abort(MPI_COMM_WORLD, 1);
        }
        rounds += BATCH;
        more = MPI_Wtime() - start < seconds;
        MPI_Bcast(&more, 1, MPI_INT, 0, MPI_COMM_WORLD);
    }
    return rounds / (MPI_Wtime() - start);
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    size_t room = LARGE + (size_t)EACH * size;
    out = malloc(room);
    in = malloc(room);
    if (size != atoi(argv[3]) || !out || !in) {
        fprintf(stderr, "mpirun started %d ranks for %s slots, or memory ran out\n", size, argv[3]);
        MPI_Abort(MPI_COMM_WORLD, 1);
    }
    memset(out, 0x5a, room);
    double seconds = atof(argv[2]);
    if (strcmp(argv[1], "pair") == 0) {
        double small = rate(ping_pong, SMALL, seconds / 2), large = rate(ping_pong, LARGE, seconds / 2);
        if (rank == 0) printf("{\"MPI round trips/s\": %f, \"MPI MiB/s\": %f}\n", small, 2 * large);
    } else {
        double rounds = rate(all_to_all, EACH, seconds);
        if (rank == 0) printf("{\"MPI all-to-all MiB/s\": %f}\n", rounds * (size - 1) * EACH / LARGE);
    }
    return MPI_Finalize();
}
