//! Reports as JSON. docs/monitoring.md describes them; names are added but never changed.

use serde_json::{Value, json};
use shunt_stats::{Field, Group, Multiplexer, Process, Reason, Record, Ring, Snapshot, Socket};

use super::cells::reason_name;

pub(super) fn report(snapshots: &[Snapshot], time: f64) -> String {
    let processes: Vec<_> = snapshots.iter().map(process).collect();
    format!("{}\n", json!({ "version": 1, "time": time, "processes": processes }))
}

fn process(snapshot: &Snapshot) -> Value {
    json!({
        "pid": snapshot.pid,
        "program": snapshot.process.program.get(),
        "status": unless_empty(snapshot.process.status.get()),
        "waits": with_numbers(json!({}), &snapshot.process, Process::totals()),
        "longest_pause_us": snapshot.process.longest_pause_us.get(),
        "totals": with_numbers(json!({}), &snapshot.totals, Socket::totals()),
        "sockets": snapshot.sockets.iter().map(|it| socket(it, snapshot)).collect::<Vec<_>>(),
        "rings": snapshot.rings.iter().map(ring).collect::<Vec<_>>(),
        "groups": snapshot.groups.iter().map(group).collect::<Vec<_>>(),
        "multiplexers": snapshot.multiplexers.iter().map(multiplexer).collect::<Vec<_>>(),
    })
}

fn socket(socket: &Socket, snapshot: &Snapshot) -> Value {
    let labels = json!({
        "fd": socket.fd.get(),
        "inode": socket.inode.get(),
        "protocol": socket.protocol_name(),
        "local": socket.local.get().map(|address| address.to_string()),
        "remote": socket.remote.get().map(|address| address.to_string()),
        "interface": unless_empty(socket.interface.get()),
        "accelerated": socket.accelerated(),
        "reason": reason_name(socket),
        "explanation": socket.reason.get().map(Reason::sentence),
        "host_rule": snapshot.process.host_rules.name(socket.host_rule.get()),
        "last_hand_back": socket.last_hand_back.get().map(Reason::name),
    });
    with_numbers(labels, socket, Socket::FIELDS)
}

fn ring(ring: &Ring) -> Value {
    let labels = json!({
        "interface": ring.interface.get(),
        "device": ring.device.get(),
        "fallback": unless_empty(ring.fallback.get()),
    });
    with_numbers(labels, ring, Ring::FIELDS)
}

fn group(group: &Group) -> Value {
    json!({
        "group": group.address.get().map(|address| address.ip().to_string()),
        "port": group.address.get().map(|address| address.port()),
        "interface": unless_empty(group.interface.get()),
        "fd": group.fd.get(),
    })
}

fn multiplexer(multiplexer: &Multiplexer) -> Value {
    let (call, fd) = multiplexer.name();
    with_numbers(json!({ "call": call, "fd": fd }), multiplexer, Multiplexer::FIELDS)
}

fn with_numbers<R: Record>(
    mut object: Value,
    record: &R,
    fields: impl IntoIterator<Item = &'static Field<R>>,
) -> Value {
    for field in fields {
        object[field.name] = (field.of)(record).get().into();
    }
    object
}

fn unless_empty(text: String) -> Option<String> {
    Some(text).filter(|text| !text.is_empty())
}
