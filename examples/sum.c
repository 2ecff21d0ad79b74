/* Each MPI rank prints the sum of all the ranks. */

#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

int main(int argc, char **argv) {
    int rank, size, sum;
    const char *node = getenv("ALLOT_NODE");

    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    printf("rank %d of %d on %s: the sum is %d\n", rank, size, node ? node : "this machine", sum);

    /* Over TCP, MPICH 4.0 with UCX can hang if one rank finalizes while another is still in its last call. */
    MPI_Barrier(MPI_COMM_WORLD);
    sleep(1);
    MPI_Finalize();
    return 0;
}
