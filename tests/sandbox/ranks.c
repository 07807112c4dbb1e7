/* Each rank says where it runs. Given a path, they then add up their numbers until it exists. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

int main(int argc, char **argv) {
    int rank, size, sum, go_on = argc > 1;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    setlinebuf(stdout);
    system("echo rank $(hostname) $(cat /proc/self/cpuset) $(cat /sys/fs/cgroup/cpuset$(cat /proc/self/cpuset)/cpuset.cpus)"
           " $(awk '/^Cpus_allowed_list/ { print $2 }' /proc/self/status)");
    for (int round = 0; round == 0 || go_on; round++) {
        MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
        if (sum != size * (size - 1) / 2) MPI_Abort(MPI_COMM_WORLD, 9);
        if (go_on && rank == size - 1) printf("round %d\n", round);
        go_on = go_on && access(argv[1], F_OK) != 0;
        MPI_Bcast(&go_on, 1, MPI_INT, 0, MPI_COMM_WORLD);
        usleep(100000);
    }
    return MPI_Finalize();
}
