/* A client of the echo example that knows only libfabric: echo_client HOST PORT SIZE...
 *
 * It checks the echo of a message of each size. Then it sends one more, and exits without waiting for
 * the reply or closing anything. */

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <rdma/fi_cm.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>

#define LARGEST (1 << 20)
#define MUST(call) must((call), #call)

static unsigned char message[LARGEST], reply[LARGEST];

static long must(long status, const char *call)
{
	if (status < 0) {
		fprintf(stderr, "%s: %s\n", call, fi_strerror(-status));
		exit(1);
	}
	return status;
}

static struct fi_cq_msg_entry next_completion(struct fid_cq *cq)
{
	struct fi_cq_msg_entry entry;
	long status;

	do
		status = fi_cq_sread(cq, &entry, 1, NULL, 100);
	while (status == -FI_EAGAIN);
	must(status, "fi_cq_sread");
	return entry;
}

int main(int argc, char **argv)
{
	struct fi_info *hints = fi_allocinfo(), *info;
	struct fi_eq_attr eq_attr = { .wait_obj = FI_WAIT_UNSPEC };
	struct fi_cq_attr cq_attr = { .wait_obj = FI_WAIT_UNSPEC, .format = FI_CQ_FORMAT_MSG };
	struct fi_eq_cm_entry connected;
	struct fid_fabric *fabric;
	struct fid_domain *domain;
	struct fid_eq *eq;
	struct fid_cq *cq;
	struct fid_ep *ep;
	uint32_t event;

	hints->caps = FI_MSG;
	hints->ep_attr->type = FI_EP_MSG;
	hints->fabric_attr->prov_name = strdup("tcp");
	MUST(fi_getinfo(FI_VERSION(1, 17), argv[1], argv[2], 0, hints, &info));
	MUST(fi_fabric(info->fabric_attr, &fabric, NULL));
	MUST(fi_domain(fabric, info, &domain, NULL));
	MUST(fi_eq_open(fabric, &eq_attr, &eq, NULL));
	MUST(fi_cq_open(domain, &cq_attr, &cq, NULL));
	MUST(fi_endpoint(domain, info, &ep, NULL));
	MUST(fi_ep_bind(ep, &eq->fid, 0));
	MUST(fi_ep_bind(ep, &cq->fid, FI_SEND | FI_RECV));
	MUST(fi_enable(ep));
	MUST(fi_connect(ep, info->dest_addr, NULL, 0));
	MUST(fi_eq_sread(eq, &event, &connected, sizeof(connected), -1, 0));
	must(event == FI_CONNECTED ? 0 : -FI_ENOTCONN, "fi_connect");

	for (int arg = 3; arg < argc; arg++) {
		size_t size = strtoul(argv[arg], NULL, 10), received = -1;

		for (size_t i = 0; i < size; i++)
			message[i] = (i + arg) % 251;
		MUST(fi_recv(ep, reply, LARGEST, NULL, 0, reply));
		MUST(fi_send(ep, message, size, NULL, 0, message));
		for (int pending = 2; pending > 0; pending--) {
			struct fi_cq_msg_entry entry = next_completion(cq);

			if (entry.op_context == reply)
				received = entry.len;
		}
		printf("%zu %s\n", size, received == size && !memcmp(message, reply, size) ? "ok" : "wrong");
	}

	fflush(stdout);
	MUST(fi_send(ep, message, LARGEST, NULL, 0, message));
	_exit(0);
}
