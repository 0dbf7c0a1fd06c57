/* Takes librdmacm down the paths that rping does not. The argument is the case to run. */
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <rdma/rdma_cma.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(condition)                                                              \
	do {                                                                          \
		if (!(condition)) {                                                   \
			fprintf(stderr, "line %d: %s (%m)\n", __LINE__, #condition); \
			exit(1);                                                      \
		}                                                                     \
	} while (0)

/* Port 2 of the first card. Connections to it start from port 2 of the second. */
#define SERVER "198.18.0.2"
enum { PORT = 7000, GRH = 40 };

static struct rdma_event_channel *passive, *active;

static struct sockaddr *address(const char *ip, int port)
{
	static struct sockaddr_in in;

	in = (struct sockaddr_in){ .sin_family = AF_INET, .sin_port = htons(port) };
	CHECK(inet_pton(AF_INET, ip, &in.sin_addr) == 1);
	return (struct sockaddr *)&in;
}

/* The next event, which must be of this type. Its private data lasts until the next call. */
static struct rdma_cm_event next(struct rdma_event_channel *channel, enum rdma_cm_event_type type)
{
	static char data[256];
	struct rdma_cm_event *event, copy;

	CHECK(!rdma_get_cm_event(channel, &event));
	copy = *event;
	if (copy.event != type)
		fprintf(stderr, "%s, status %d\n", rdma_event_str(copy.event), copy.status);
	CHECK(copy.event == type);
	if (copy.param.conn.private_data_len)
		copy.param.conn.private_data =
			memcpy(data, copy.param.conn.private_data, copy.param.conn.private_data_len);
	CHECK(!rdma_ack_cm_event(event));
	return copy;
}

static int is_readable(struct rdma_event_channel *channel)
{
	return poll(&(struct pollfd){ .fd = channel->fd, .events = POLLIN }, 1, 0);
}

static struct rdma_cm_id *new_id(struct rdma_event_channel *channel, enum rdma_port_space space)
{
	struct rdma_cm_id *id;

	CHECK(!rdma_create_id(channel, &id, NULL, space));
	return id;
}

static struct rdma_cm_id *listener(enum rdma_port_space space, int backlog)
{
	struct rdma_cm_id *id = new_id(passive, space);

	CHECK(!rdma_bind_addr(id, address("0.0.0.0", PORT)) && !rdma_listen(id, backlog));
	return id;
}

static void add_qp(struct rdma_cm_id *id)
{
	struct ibv_qp_init_attr wanted = { .cap = { 4, 4, 1, 1, 16 }, .qp_type = id->qp_type };

	CHECK(!rdma_create_qp(id, NULL, &wanted));
}

static struct rdma_cm_id *routed(enum rdma_port_space space)
{
	struct rdma_cm_id *id = new_id(active, space);

	CHECK(!rdma_resolve_addr(id, NULL, address(SERVER, PORT), 1000));
	next(active, RDMA_CM_EVENT_ADDR_RESOLVED);
	CHECK(!rdma_resolve_route(id, 1000));
	next(active, RDMA_CM_EVENT_ROUTE_RESOLVED);
	add_qp(id);
	return id;
}

static struct rdma_conn_param *saying(const char *text)
{
	static struct rdma_conn_param param = { .initiator_depth = 2, .responder_resources = 1 };

	param.private_data = text;
	param.private_data_len = strlen(text) + 1;
	return &param;
}

/* Sends one message, by the datagram address if there is one, and waits for it. */
static void carry(struct rdma_cm_id *from, struct rdma_cm_id *to, struct rdma_ud_param *ud)
{
	static char in[GRH + 8];
	struct ibv_mr *mr = ibv_reg_mr(to->pd, in, sizeof in, IBV_ACCESS_LOCAL_WRITE);
	struct ibv_sge into = { (uintptr_t)in, sizeof in, mr->lkey }, out = { (uintptr_t) "payload", 8, 0 };
	struct ibv_recv_wr receive = { .sg_list = &into, .num_sge = 1 }, *bad_receive;
	struct ibv_send_wr send = { .sg_list = &out, .num_sge = 1, .opcode = IBV_WR_SEND,
				    .send_flags = IBV_SEND_INLINE }, *bad_send;
	struct ibv_wc wc;

	if (ud) {
		CHECK((send.wr.ud.ah = ibv_create_ah(from->pd, &ud->ah_attr)));
		send.wr.ud.remote_qpn = ud->qp_num;
		send.wr.ud.remote_qkey = ud->qkey;
	}
	memset(in, 0, sizeof in);
	CHECK(!ibv_post_recv(to->qp, &receive, &bad_receive) && !ibv_post_send(from->qp, &send, &bad_send));
	while (!ibv_poll_cq(to->recv_cq, 1, &wc))
		usleep(100);
	CHECK(wc.status == IBV_WC_SUCCESS && !strcmp(in + (ud ? GRH : 0), "payload"));
}

static void connected(void)
{
	struct rdma_cm_id *listening = listener(RDMA_PS_TCP, 0), *client = routed(RDMA_PS_TCP), *server;
	struct rdma_cm_event event;
	struct ibv_qp_attr attr;
	struct ibv_qp_init_attr init;
	uint8_t timeout = 12;

	CHECK(!rdma_set_option(client, RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &timeout, 1));
	CHECK(!rdma_connect(client, saying("request")));
	event = next(passive, RDMA_CM_EVENT_CONNECT_REQUEST);
	server = event.id;
	CHECK(event.listen_id == listening && !strcmp(event.param.conn.private_data, "request"));
	CHECK(event.param.conn.private_data_len == 56 && event.param.conn.responder_resources == 2);
	CHECK(server->verbs != client->verbs && server->port_num == 2 && client->port_num == 2);
	CHECK(rdma_get_dst_port(server) == rdma_get_src_port(client));
	add_qp(server);
	CHECK(!rdma_accept(server, saying("reply")) && !is_readable(passive));
	CHECK(!strcmp(next(active, RDMA_CM_EVENT_ESTABLISHED).param.conn.private_data, "reply"));
	next(passive, RDMA_CM_EVENT_ESTABLISHED);
	CHECK(!ibv_query_qp(client->qp, &attr, IBV_QP_TIMEOUT, &init) && attr.timeout == 12);
	carry(client, server, NULL);
	carry(server, client, NULL);
	CHECK(!rdma_disconnect(client));
	next(passive, RDMA_CM_EVENT_DISCONNECTED);
	CHECK(!rdma_disconnect(server));
	next(active, RDMA_CM_EVENT_DISCONNECTED);
	CHECK(!is_readable(passive) && !is_readable(active));
}

static void refused(void)
{
	struct rdma_cm_id *listening, *id = routed(RDMA_PS_TCP);
	struct rdma_cm_event event;

	CHECK(rdma_connect(id, &(struct rdma_conn_param){ .private_data = (char[57]){ 0 }, .private_data_len = 57 }) && errno == EINVAL);
	CHECK(!rdma_connect(id, saying("nobody listens")) && next(active, RDMA_CM_EVENT_REJECTED).status == 8);

	CHECK(!rdma_connect(routed(RDMA_PS_TCP), saying("just before the listener")));
	listening = listener(RDMA_PS_TCP, 1);
	CHECK(!rdma_connect(routed(RDMA_PS_TCP), saying("past the backlog")));
	CHECK(next(active, RDMA_CM_EVENT_REJECTED).status == 28);
	CHECK(!rdma_reject(next(passive, RDMA_CM_EVENT_CONNECT_REQUEST).id, "no", 3));
	event = next(active, RDMA_CM_EVENT_REJECTED);
	CHECK(event.status == 28 && !strcmp(event.param.conn.private_data, "no"));

	id = new_id(active, RDMA_PS_TCP);
	CHECK(rdma_bind_addr(id, address(SERVER, PORT)) && errno == EADDRNOTAVAIL);
	CHECK(rdma_bind_addr(id, address("198.18.0.99", 0)) && errno == EADDRNOTAVAIL);
	CHECK(!rdma_resolve_addr(id, NULL, address("198.18.0.99", PORT), 1000));
	CHECK(next(active, RDMA_CM_EVENT_ADDR_ERROR).status == -EHOSTUNREACH);

	CHECK(!rdma_connect(routed(RDMA_PS_TCP), saying("never read")) && !rdma_destroy_id(listening));
	CHECK(next(active, RDMA_CM_EVENT_REJECTED).status == 28 && !is_readable(passive));
	CHECK(!rdma_bind_addr(new_id(active, RDMA_PS_TCP), address(SERVER, PORT)));
	CHECK(rdma_bind_addr(new_id(active, RDMA_PS_TCP), address(SERVER, PORT)) && errno == EADDRINUSE);
}

static void datagrams(void)
{
	struct rdma_cm_id *client = routed(RDMA_PS_UDP), *server;
	struct rdma_cm_event event;

	listener(RDMA_PS_UDP, 0);
	CHECK(!rdma_connect(routed(RDMA_PS_UDP), saying("unwanted")));
	CHECK(!rdma_reject(next(passive, RDMA_CM_EVENT_CONNECT_REQUEST).id, NULL, 0));
	CHECK(next(active, RDMA_CM_EVENT_UNREACHABLE).status == 2);
	CHECK(!rdma_connect(client, saying("where")));
	event = next(passive, RDMA_CM_EVENT_CONNECT_REQUEST);
	CHECK(!strcmp(event.param.ud.private_data, "where"));
	add_qp(server = event.id);
	CHECK(!rdma_accept(server, saying("here")));
	event = next(active, RDMA_CM_EVENT_ESTABLISHED);
	CHECK(event.param.ud.qp_num == server->qp->qp_num && !strcmp(event.param.ud.private_data, "here"));
	carry(client, server, &event.param.ud);
}

static void multicast(void)
{
	const char *own[] = { "198.18.0.1", "198.18.0.3" };
	struct rdma_cm_id *members[2];
	struct rdma_cm_event event;

	for (int i = 0; i < 2; i++) {
		members[i] = new_id(active, RDMA_PS_UDP);
		CHECK(!rdma_bind_addr(members[i], address(own[i], 0)));
		add_qp(members[i]);
		CHECK(!rdma_join_multicast(members[i], address("239.1.2.3", 0), &own[i]));
		event = next(active, RDMA_CM_EVENT_MULTICAST_JOIN);
		CHECK(event.id == members[i] && event.param.ud.private_data == &own[i]);
	}
	CHECK(!rdma_leave_multicast(members[1], address("239.1.2.3", 0)));
	carry(members[1], members[0], &event.param.ud);
}

static void channels(void)
{
	struct rdma_cm_id *id = new_id(active, RDMA_PS_TCP);
	struct rdma_cm_event *event;

	CHECK(!fcntl(active->fd, F_SETFL, O_NONBLOCK));
	CHECK(rdma_get_cm_event(active, &event) && errno == EAGAIN);
	CHECK(!rdma_resolve_addr(id, NULL, address("127.0.0.1", PORT), 1000) && is_readable(active));
	CHECK(!rdma_migrate_id(id, passive) && !is_readable(active));
	CHECK(next(passive, RDMA_CM_EVENT_ADDR_RESOLVED).id == id && id->port_num == 1);
	/* With no channel, each call waits for its own event. */
	CHECK(!rdma_migrate_id(id, NULL) && !rdma_resolve_route(id, 1000) && id->route.num_paths == 1);
	CHECK(!rdma_destroy_id(id));
}

static void killed_peer(void)
{
	struct rdma_cm_id *server;
	pid_t child;

	listener(RDMA_PS_TCP, 0);
	CHECK((child = fork()) >= 0);
	if (!child) {
		execl("/proc/self/exe", "client", "connect_and_wait", NULL);
		_exit(1);
	}
	add_qp(server = next(passive, RDMA_CM_EVENT_CONNECT_REQUEST).id);
	CHECK(!rdma_accept(server, NULL));
	next(passive, RDMA_CM_EVENT_ESTABLISHED);
	CHECK(!kill(child, SIGKILL) && waitpid(child, NULL, 0) == child);
	CHECK(next(passive, RDMA_CM_EVENT_DISCONNECTED).id == server);
}

static void connect_and_wait(void)
{
	CHECK(!rdma_connect(routed(RDMA_PS_TCP), NULL));
	next(active, RDMA_CM_EVENT_ESTABLISHED);
	next(active, RDMA_CM_EVENT_DISCONNECTED);
}

/* Needs $GILBOA, and cards named mlx4_N. It leaves the second one removed. */
static void faults(void)
{
	struct rdma_cm_id *id = routed(RDMA_PS_TCP);

	CHECK(!system("\"$GILBOA\" fault link-down=mlx4_0:2") && !rdma_connect(id, NULL));
	CHECK(next(active, RDMA_CM_EVENT_UNREACHABLE).status == -ETIMEDOUT);
	CHECK(!system("\"$GILBOA\" fault remove=mlx4_1"));
	CHECK(next(active, RDMA_CM_EVENT_DEVICE_REMOVAL).id == id);
}

int main(int argc, char **argv)
{
#define CASE(name) { #name, name }
	static const struct { const char *name; void (*run)(void); } cases[] = {
		CASE(connected), CASE(refused), CASE(datagrams), CASE(multicast), CASE(channels),
		CASE(killed_peer), CASE(connect_and_wait), CASE(faults),
	};

	CHECK(argc == 2 && (passive = rdma_create_event_channel()) && (active = rdma_create_event_channel()));
	for (size_t i = 0; i < sizeof cases / sizeof *cases; i++)
		if (!strcmp(argv[1], cases[i].name))
			return cases[i].run(), 0;
	return 2;
}
