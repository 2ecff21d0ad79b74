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

    /* Over TCP, MPICH 4.0 with UCX can hang in MPI_Finalize. It does not if every rank has sent to every other, and all
       have left their last call. */
    int *unused = calloc(2 * size, sizeof(int));
    MPI_Alltoall(unused, 1, MPI_INT, unused + size, 1, MPI_INT, MPI_COMM_WORLD);
    free(unused);
    sleep(1);
    MPI_Finalize();
    return 0;
}
