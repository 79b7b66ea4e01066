#include "sched/pipeline/bridge.h"

enum status port_open(struct port *port, struct queue *compute, struct port_buffers buffers,
                      struct error *err)
{
    struct device *device = compute->device;
    const struct device_api *api = device->api;
    *port = (struct port){.buffers = buffers, .compute = compute};
    if (api->queue_open(device, &port->inbound, err) ||
        (buffers.outbox && api->queue_open(device, &port->outbound, err)) ||
        api->event_open(device, &port->inbox_filled, err) ||
        api->event_open(device, &port->step_begun, err) ||
        api->event_open(device, &port->outbox_filled, err) ||
        api->event_open(device, &port->outbox_emptied, err))
        return err->status;
    return STATUS_OK;
}

void port_close(struct port *port)
{
    if (!port->compute)
        return;
    struct device *device = port->compute->device;
    const struct device_api *api = device->api;
    if (port->inbound)
        api->queue_close(port->inbound);
    if (port->outbound)
        api->queue_close(port->outbound);
    api->event_close(device, port->inbox_filled);
    api->event_close(device, port->step_begun);
    api->event_close(device, port->outbox_filled);
    api->event_close(device, port->outbox_emptied);
}

enum status port_await_inbox(const struct port *port, struct error *err)
{
    struct device *device = port->compute->device;
    return device->api->event_wait(device, port->step_begun, err);
}

void port_receive(const struct port *port, struct delivery delivery)
{
    const struct device_api *api = port->compute->device->api;
    const struct port_buffers *buffers = &port->buffers;
    for (int i = 0; i < N_PARCELS; i++)
        if (delivery.bytes[i])
            api->upload(port->inbound, buffers->inboxes[i], delivery.parcels[i], delivery.bytes[i]);
    api->event_record(port->inbound, port->inbox_filled);

    api->queue_await(port->compute, port->inbox_filled);
    for (int i = 0; i < N_PARCELS; i++)
        if (delivery.bytes[i])
            api->copy(port->compute, buffers->places[i], buffers->inboxes[i], delivery.bytes[i]);
    api->event_record(port->compute, port->step_begun);
}

void port_send(const struct port *port, float *host, size_t bytes, struct event *done)
{
    const struct device_api *api = port->compute->device->api;
    api->queue_await(port->compute, port->outbox_emptied);
    api->copy(port->compute, port->buffers.outbox, port->buffers.places[PARCEL_RESIDUAL], bytes);
    api->event_record(port->compute, port->outbox_filled);

    api->queue_await(port->outbound, port->outbox_filled);
    api->download(port->outbound, host, port->buffers.outbox, bytes);
    api->event_record(port->outbound, port->outbox_emptied);
    api->event_record(port->outbound, done);
}
