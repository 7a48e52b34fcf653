//! Reports in Prometheus's text format.

use std::collections::BTreeMap;
use std::fmt::Write;

use shunt_stats::{Field, Kind, Record, Ring, Snapshot, Socket};

use super::cells::{address_or, reason_name};

/// Each socket's own series come only with `each_socket`: short connections would swamp a server.
pub(super) fn report(snapshots: &[Snapshot], each_socket: bool) -> String {
    let (mut processes, mut totals, mut rings, mut sockets) = (vec![], vec![], vec![], vec![]);
    let (mut by_path, mut groups) = (BTreeMap::<_, u64>::new(), Vec::new());
    let mut multiplexers = Vec::new();
    for snapshot in snapshots {
        let program = escaped(&snapshot.process.program.get());
        let process = format!("pid=\"{}\",program=\"{program}\"", snapshot.pid);
        processes.push((process.clone(), &snapshot.process));
        totals.push((process.clone(), &snapshot.totals));
        groups.push((process.clone(), snapshot.groups.len()));
        for ring in &snapshot.rings {
            let [interface, device] = [&ring.interface, &ring.device].map(|it| escaped(&it.get()));
            let id = ring.serial().get();
            let labels =
                format!("{process},ring=\"{id}\",interface=\"{interface}\",device=\"{device}\"");
            rings.push((labels, ring));
        }
        for multiplexer in &snapshot.multiplexers {
            let (call, fd) = multiplexer.name();
            let fd = fd.map_or(String::new(), |fd| format!(",fd=\"{fd}\""));
            multiplexers.push((format!("{process},call=\"{call}\"{fd}"), multiplexer));
        }
        for socket in &snapshot.sockets {
            let process = format!("{process},protocol=\"{}\"", socket.protocol_name());
            let path = match reason_name(socket) {
                Some(reason) => format!("path=\"kernel\",reason=\"{reason}\""),
                None => "path=\"shunt\"".into(),
            };
            *by_path.entry(format!("{process},{path}")).or_default() += 1;
            if each_socket {
                let [local, remote] = [&socket.local, &socket.remote].map(|it| address_or(it, ""));
                let (fd, inode) = (socket.fd.get(), socket.inode.get());
                let labels =
                    format!("fd=\"{fd}\",inode=\"{inode}\",local=\"{local}\",remote=\"{remote}\"");
                sockets.push((format!("{process},{labels}"), socket));
            }
        }
    }
    let mut text = String::new();
    family(&mut text, "shunt_sockets", "Open sockets, by their path.", "gauge", by_path);
    family(&mut text, "shunt_multicast_memberships", "Groups joined.", "gauge", groups);
    families(&mut text, "shunt", Socket::totals(), &totals);
    families(&mut text, "shunt_wait", Record::FIELDS, &processes);
    families(&mut text, "shunt_multiplexer", Record::FIELDS, &multiplexers);
    families(&mut text, "shunt_ring", Ring::FIELDS, &rings);
    families(&mut text, "shunt_socket", Socket::FIELDS, &sockets);
    text
}

fn families<R: Record>(
    text: &mut String,
    prefix: &str,
    fields: impl IntoIterator<Item = &'static Field<R>>,
    records: &[(String, &R)],
) {
    for Field { name, help, kind, of } in fields {
        let samples = records.iter().map(|(labels, record)| (labels, of(record).get()));
        let (suffix, kind) = match kind {
            Kind::Total => ("_total", "counter"),
            Kind::Gauge => ("", "gauge"),
        };
        match name.strip_suffix("_us") {
            None => family(text, &format!("{prefix}_{name}{suffix}"), help, kind, samples),
            Some(name) => {
                let samples = samples.map(|(labels, micros)| (labels, micros as f64 / 1e6));
                let help = help.replace("microseconds", "seconds");
                family(text, &format!("{prefix}_{name}_seconds{suffix}"), &help, kind, samples);
            }
        }
    }
}

fn family(
    text: &mut String,
    name: &str,
    help: &str,
    kind: &str,
    samples: impl IntoIterator<Item = (impl std::fmt::Display, impl std::fmt::Display)>,
) {
    for (index, (labels, value)) in samples.into_iter().enumerate() {
        if index == 0 {
            let _ = writeln!(text, "# HELP {name} {help}\n# TYPE {name} {kind}");
        }
        let _ = writeln!(text, "{name}{{{labels}}} {value}");
    }
}

/// Line ends cannot occur: [`shunt_stats::Text`] replaces them.
fn escaped(label: &str) -> String {
    label.replace('\\', "\\\\").replace('"', "\\\"")
}
