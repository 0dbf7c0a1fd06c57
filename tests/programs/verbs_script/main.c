#include <unistd.h>

#include <rdma/ib_user_verbs.h>

#include "script.h"

struct ibv_context *context;
struct ibv_device_attr limits;
struct ibv_pd *pd;
struct ibv_cq *cq;

void *made(void *object)
{
	if (object)
		puts(": ok");
	else
		printf(": errno %d\n", errno);
	return object;
}

int done(int result)
{
	if (result == 0)
		puts(": ok");
	else if (result > 0)
		printf(": errno %d\n", result);
	else
		printf(": %d, errno %d\n", result, errno);
	return result == 0;
}

void need(int holds, const char *what)
{
	if (!holds) {
		printf("cannot go on without %s: errno %d\n", what, errno);
		exit(1);
	}
}

static void query_port(int port)
{
	struct ibv_port_attr attr;
	printf("query port %d", port);
	if (!DONE(ibv_query_port(context, port, &attr)))
		return;
	printf("port %d:", port);
	FIELD(attr, state), FIELD(attr, max_mtu), FIELD(attr, active_mtu), FIELD(attr, gid_tbl_len);
	FIELD(attr, port_cap_flags), FIELD(attr, max_msg_sz), FIELD(attr, bad_pkey_cntr);
	FIELD(attr, qkey_viol_cntr), FIELD(attr, pkey_tbl_len), FIELD(attr, lid), FIELD(attr, sm_lid);
	FIELD(attr, lmc), FIELD(attr, max_vl_num), FIELD(attr, sm_sl), FIELD(attr, subnet_timeout);
	FIELD(attr, init_type_reply), FIELD(attr, active_width), FIELD(attr, active_speed);
	FIELD(attr, phys_state), FIELD(attr, link_layer), FIELD(attr, flags), puts("");

	const int gids[] = {0, 1, attr.gid_tbl_len - 1};
	EACH(i, gids) {
		union ibv_gid gid;
		printf("query port %d gid %d", port, gids[i]);
		if (DONE(ibv_query_gid(context, port, gids[i], &gid)))
			printf("port %d gid %d: %llx %llx\n", port, gids[i], gid.global.subnet_prefix,
			       gid.global.interface_id);
	}
	const int pkeys[] = {0, 1, attr.pkey_tbl_len - 1, attr.pkey_tbl_len};
	EACH(i, pkeys) {
		__be16 pkey;
		printf("query port %d pkey %d", port, pkeys[i]);
		if (DONE(ibv_query_pkey(context, port, pkeys[i], &pkey)))
			printf("port %d pkey %d: %x\n", port, pkeys[i], pkey);
	}
}

void query_device(void)
{
	struct ibv_device_attr_ex more;
	NEED(!ibv_query_device_ex(context, NULL, &more));
	limits = more.orig_attr;
	printf("identity: fw_ver=%s", limits.fw_ver);
	FIELD(*context->device, node_type), FIELD(*context->device, transport_type);
	FIELD(limits, node_guid), FIELD(limits, sys_image_guid), FIELD(limits, vendor_id);
	FIELD(limits, vendor_part_id), FIELD(limits, hw_ver), FIELD(limits, phys_port_cnt);
	printf("\nfeatures:");
	FIELD(limits, device_cap_flags), FIELD(limits, atomic_cap), FIELD(limits, page_size_cap);
	FIELD(limits, max_mr_size), FIELD(limits, local_ca_ack_delay), FIELD(limits, max_pkeys);
	printf("\nobjects:");
	FIELD(limits, max_qp), FIELD(limits, max_cq), FIELD(limits, max_mr), FIELD(limits, max_pd);
	FIELD(limits, max_srq), FIELD(limits, max_mw), FIELD(limits, max_ah), FIELD(limits, max_fmr);
	FIELD(limits, max_mcast_grp), FIELD(limits, max_mcast_qp_attach);
	FIELD(limits, max_total_mcast_qp_attach);
	printf("\nsizes:");
	FIELD(limits, max_qp_wr), FIELD(limits, max_sge), FIELD(limits, max_sge_rd);
	FIELD(limits, max_cqe), FIELD(limits, max_srq_wr), FIELD(limits, max_srq_sge);
	FIELD(limits, max_qp_rd_atom), FIELD(limits, max_qp_init_rd_atom);
	FIELD(limits, max_res_rd_atom);
	printf("\nextended:");
	FIELD(more, completion_timestamp_mask), FIELD(more, hca_core_clock);
	FIELD(more, device_cap_flags_ex), FIELD(more, odp_caps.general_caps);
	FIELD(more, tso_caps.max_tso), FIELD(more, rss_caps.supported_qpts);
	FIELD(more, max_wq_type_rq), FIELD(more, raw_packet_caps);
	FIELD(more, cq_mod_caps.max_cq_count), FIELD(more, cq_mod_caps.max_cq_period), puts("");

	struct ibv_values_ex clock = {.comp_mask = IBV_VALUES_MASK_RAW_CLOCK};
	printf("read the clock"), DONE(ibv_query_rt_values_ex(context, &clock));
	for (int port = 0; port <= 3; port++)
		query_port(port);
}

/* Commands that no library would send, written straight to the device. */
void write_commands(void)
{
	enum { DEALLOC = IB_USER_VERBS_CMD_DEALLOC_PD, ALLOC = IB_USER_VERBS_CMD_ALLOC_PD };
	const uint32_t nobody = 0x7fffff;
	const struct {
		const char *name;
		uint32_t command;
		uint16_t in_words, out_words;
		size_t length;
		uint32_t first_word;
	} cases[] = {
		{"half a header", DEALLOC, 1, 0, 4, 0},
		{"an unknown command", 200, 3, 0, 12, 0},
		{"unknown flags", DEALLOC | 1 << 16, 3, 0, 12, nobody},
		{"an unknown extended command", 100 | 1u << 31, 0, 0, 24, 0},
		{"a length that is not the header's", DEALLOC, 4, 0, 12, nobody},
		{"a body that is too short", DEALLOC, 2, 0, 8, 0},
		{"a reply that has no room", ALLOC, 4, 0, 16, 0},
		{"a reply at a bad address", ALLOC, 4, 3, 16, 8},
		{"an unknown PD", DEALLOC, 3, 0, 12, nobody},
		{"a CQ as a PD", DEALLOC, 3, 0, 12, cq->handle},
		{"an unknown MR", IB_USER_VERBS_CMD_DEREG_MR, 3, 0, 12, nobody},
		{"an unknown AH", IB_USER_VERBS_CMD_DESTROY_AH, 3, 0, 12, nobody},
	};
	EACH(i, cases) {
		struct {
			struct ib_uverbs_cmd_hdr header;
			uint32_t body[6];
		} message = {{cases[i].command, cases[i].in_words, cases[i].out_words},
			     {cases[i].first_word}};
		printf("write %s", cases[i].name);
		DONE(write(context->cmd_fd, &message, cases[i].length) < 0 ? errno : 0);
	}
}

/* Events come by interrupt, so the script waits for the one that it expects. */
void print_event(void)
{
	struct ibv_async_event event;
	alarm(120);
	NEED(!ibv_get_async_event(context, &event));
	alarm(0);
	printf("event: %s\n", ibv_event_type_str(event.event_type));
	ibv_ack_async_event(&event);
}

int main(void)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);
	NEED(devices && devices[0] && devices[1]);
	/* The order of the list is the kernel's choice. */
	int first = strcmp(devices[0]->name, devices[1]->name) < 0 ? 0 : 1;
	printf("devices: %s %s\n", devices[first]->name, devices[!first]->name);
	NEED(context = ibv_open_device(devices[first]));
	NEED(pd = ibv_alloc_pd(context));
	NEED(cq = ibv_create_cq(context, 64, NULL, NULL, 0));
	query_device();
	register_memory();
	create_cqs();
	create_srqs();
	create_address_handles();
	create_qps();
	modify_qps();
	join_groups();
	share_xrc();
	fail_requests();
	write_commands();
	printf("destroy the CQ"), DONE(ibv_destroy_cq(cq));
	printf("free the PD"), DONE(ibv_dealloc_pd(pd));
	printf("close"), DONE(ibv_close_device(context));
	return 0;
}
