/* Checks the results of point-to-point, all-to-all and one-sided calls among all ranks. */
#include <mpi.h>
#include <stdio.h>

/* In ints: inline, copied, and large enough for a rendezvous. */
static const int SIZES[] = { 1, 500, 100000 };
enum { LARGEST = 100000, BLOCK = 2000 };

static int rank, ranks;

static int pattern(int from, int to, int index)
{
	return from * 1000003 + to * 7919 + index;
}

static void fill(int *data, int count, int from, int to)
{
	for (int i = 0; i < count; i++)
		data[i] = pattern(from, to, i);
}

static void expect(const char *what, long found, long wanted)
{
	if (found != wanted) {
		fprintf(stderr, "rank %d: %s gave %ld, not %ld\n", rank, what, found, wanted);
		MPI_Abort(MPI_COMM_WORLD, 1);
	}
}

static void check(const char *what, const int *data, int count, int from, int to)
{
	for (int i = 0; i < count; i++)
		expect(what, data[i], pattern(from, to, i));
}

static void point_to_point(int *out, int *in)
{
	int next = (rank + 1) % ranks, previous = (rank + ranks - 1) % ranks;

	for (size_t i = 0; i < sizeof SIZES / sizeof *SIZES; i++) {
		fill(out, SIZES[i], rank, next);
		MPI_Sendrecv(out, SIZES[i], MPI_INT, next, 0, in, SIZES[i], MPI_INT, previous, 0,
			     MPI_COMM_WORLD, MPI_STATUS_IGNORE);
		check("MPI_Sendrecv", in, SIZES[i], previous, rank);
	}
}

static void all_to_all(int *out, int *in)
{
	for (int peer = 0; peer < ranks; peer++)
		fill(out + peer * BLOCK, BLOCK, rank, peer);
	MPI_Alltoall(out, BLOCK, MPI_INT, in, BLOCK, MPI_INT, MPI_COMM_WORLD);
	for (int peer = 0; peer < ranks; peer++)
		check("MPI_Alltoall", in + peer * BLOCK, BLOCK, peer, rank);
}

static void one_sided(int *out, int *in)
{
	struct shared { long counter; int block[BLOCK]; } *shared;
	const MPI_Aint block = sizeof shared->counter;
	int next = (rank + 1) % ranks, previous = (rank + ranks - 1) % ranks;
	long one = 1, ticket, tickets;
	MPI_Win window;

	MPI_Win_allocate(sizeof *shared, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &shared, &window);
	shared->counter = 0;
	fill(out, BLOCK, rank, next);
	MPI_Win_fence(0, window);
	MPI_Put(out, BLOCK, MPI_INT, next, block, BLOCK, MPI_INT, window);
	MPI_Win_fence(0, window);
	check("MPI_Put", shared->block, BLOCK, previous, rank);
	MPI_Get(in, BLOCK, MPI_INT, next, block, BLOCK, MPI_INT, window);
	MPI_Fetch_and_op(&one, &ticket, MPI_LONG, 0, 0, MPI_SUM, window);
	MPI_Win_fence(0, window);
	check("MPI_Get", in, BLOCK, rank, next);

	/* Each rank must have drawn a ticket of its own. */
	ticket = 1L << ticket;
	MPI_Allreduce(&ticket, &tickets, 1, MPI_LONG, MPI_BOR, MPI_COMM_WORLD);
	expect("MPI_Fetch_and_op", tickets, (1L << ranks) - 1);
	expect("the counter", shared->counter, rank == 0 ? ranks : 0);
	MPI_Win_free(&window);
}

int main(int argc, char **argv)
{
	static int out[LARGEST], in[LARGEST];

	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &ranks);
	expect("the room for all ranks", ranks <= LARGEST / BLOCK, 1);
	point_to_point(out, in);
	all_to_all(out, in);
	one_sided(out, in);
	printf("rank %d of %d is right\n", rank, ranks);
	return MPI_Finalize();
}
