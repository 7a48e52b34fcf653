//! Reports in Prometheus's text format, version 0.0.4.
//!
//! OpenMetrics would not do: node_exporter's textfile collector and `promtool check metrics` take
//! its counters as untyped, because its `# TYPE` lines leave out `_total`.

use std::collections::BTreeMap;
use std::fmt;

use anyhow::Result;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{
    DescriptorEncoder, EncodeCounterValue, EncodeGaugeValue, EncodeMetric, prometheus_text,
};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::registry::Registry;
use shunt_stats::{Field, Kind, Process, Record, Ring, Socket};

use super::cells::address_or;
use super::entry::{DIRECTIONS, Entry};
use super::listing::Listing;

type Labels = Vec<(&'static str, String)>;

/// Each socket gets series of its own only with `each_socket`, because short connections would
/// swamp a server with them.
pub(super) fn report(listings: Vec<Listing>, each_socket: bool) -> Result<String> {
    let (mut registry, mut text) = (Registry::default(), String::new());
    registry.register_collector(Box::new(Report { listings, each_socket }));
    prometheus_text::encode(&mut text, &registry)?;
    Ok(text)
}

#[derive(Debug)]
struct Report {
    listings: Vec<Listing>,
    each_socket: bool,
}

impl Collector for Report {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let (mut processes, mut totals, mut rings, mut sockets) = (vec![], vec![], vec![], vec![]);
        let (mut by_path, mut groups) = (BTreeMap::<_, u64>::new(), Vec::new());
        let (mut multiplexers, mut servers, mut unseen) = (Vec::new(), Vec::new(), Vec::new());
        let (mut by_cause, mut shares) = (BTreeMap::<_, u64>::new(), Vec::new());
        for listing in &self.listings {
            let process =
                vec![("pid", listing.pid.to_string()), ("program", listing.process.program.get())];
            let with = |more: Labels| [process.clone(), more].concat();
            processes.push((process.clone(), &listing.process));
            totals.push((process.clone(), &listing.totals));
            groups.push((process.clone(), listing.groups.len() as u64));
            servers.push(with(vec![("server", listing.server.to_string())]));
            for (way, direction) in DIRECTIONS.into_iter().enumerate() {
                let labels = with(vec![("direction", direction.into())]);
                shares.extend(listing.traffic().0[way].ratio().map(|it| (labels.clone(), it)));
                unseen.push((labels, listing.unseen_bytes()[way]));
            }
            rings.extend(listing.rings.iter().map(|ring| (with(ring_labels(ring)), ring)));
            for multiplexer in &listing.multiplexers {
                let (call, fd) = multiplexer.name();
                let mut labels = with(vec![("call", call.into())]);
                labels.extend(fd.map(|fd| ("fd", fd.to_string())));
                multiplexers.push((labels, multiplexer));
            }
            for socket in &listing.sockets {
                *by_path.entry(with(path_labels(socket))).or_default() += 1;
                cause_labels(socket).for_each(|it| *by_cause.entry(with(it)).or_default() += 1);
                if self.each_socket {
                    sockets.push((with(socket_labels(socket)), &socket.record));
                }
            }
        }
        let out = &mut encoder;
        let by_path = by_path.iter().map(|(labels, count)| (labels, *count));
        family(out, "shunt_sockets", "Open sockets, by their path.", Kind::Gauge, by_path)?;
        let by_cause = by_cause.iter().map(|(labels, count)| (labels, *count));
        let help = "Open sockets whose traffic in this direction goes through the kernel.";
        family(out, "shunt_kernel_sockets", help, Kind::Gauge, by_cause)?;
        let shares = shares.iter().map(|(labels, ratio)| (labels, *ratio));
        let help = "The share of the payload bytes that has bypassed the kernel.";
        family(out, "shunt_accelerated_ratio", help, Kind::Gauge, shares)?;
        let unseen = unseen.iter().map(|(labels, bytes)| (labels, *bytes));
        let help =
            "Payload of open connections that the kernel carried for calls that bypass libc.";
        family(out, "shunt_unseen_bytes", help, Kind::Gauge, unseen)?;
        let (servers, help) =
            (servers.iter().map(|it| (it, 1_u64)), "The server that it is part of.");
        family(out, "shunt_process_info", help, Kind::Gauge, servers)?;
        let groups = groups.iter().map(|(labels, count)| (labels, *count));
        family(out, "shunt_multicast_memberships", "Groups joined.", Kind::Gauge, groups)?;
        families(out, "shunt", Socket::totals(), &totals)?;
        families(out, "shunt_wait", Process::totals(), &processes)?;
        let gauges = Process::FIELDS.iter().filter(|field| field.kind == Kind::Gauge);
        families(out, "shunt", gauges, &processes)?;
        families(out, "shunt_multiplexer", Record::FIELDS, &multiplexers)?;
        families(out, "shunt_ring", Ring::FIELDS, &rings)?;
        families(out, "shunt_socket", Socket::FIELDS, &sockets)
    }
}

fn ring_labels(ring: &Ring) -> Labels {
    vec![
        ("ring", ring.serial().get().to_string()),
        ("interface", ring.interface.get()),
        ("device", ring.device.get()),
    ]
}

fn path_labels(socket: &Entry) -> Labels {
    let protocol = ("protocol", socket.protocol_name().into());
    match socket.why() {
        Some(why) => vec![protocol, ("path", "kernel".into()), ("reason", why.name().into())],
        None => vec![protocol, ("path", "shunt".into())],
    }
}

/// The labels of each direction that goes through the kernel.
fn cause_labels(socket: &Entry) -> impl Iterator<Item = Labels> {
    DIRECTIONS.into_iter().zip(socket.whys()).filter_map(|(direction, why)| {
        let (why, protocol) = (why?, socket.protocol_name().into());
        let labels = [
            ("protocol", protocol),
            ("direction", direction.into()),
            ("reason", why.name().into()),
        ];
        Some(labels.into_iter().chain(why.cause.map(|cause| ("cause", cause))).collect())
    })
}

fn socket_labels(socket: &Socket) -> Labels {
    vec![
        ("protocol", socket.protocol_name().into()),
        ("fd", socket.fd.get().to_string()),
        ("inode", socket.inode.get().to_string()),
        ("local", address_or(&socket.local, "")),
        ("remote", address_or(&socket.remote, "")),
    ]
}

/// Writes one metric family for each field. Microseconds become seconds, Prometheus's base unit.
fn families<R: Record>(
    out: &mut DescriptorEncoder,
    prefix: &str,
    fields: impl IntoIterator<Item = &'static Field<R>>,
    records: &[(Labels, &R)],
) -> fmt::Result {
    fields.into_iter().try_for_each(|Field { name, help, kind, of }| {
        let samples = records.iter().map(|(labels, record)| (labels, of(record).get()));
        match name.strip_suffix("_us") {
            None => family(out, &format!("{prefix}_{name}"), help, *kind, samples),
            Some(name) => {
                let samples = samples.map(|(labels, micros)| (labels, micros as f64 / 1e6));
                let help = help.replace("microseconds", "seconds");
                family(out, &format!("{prefix}_{name}_seconds"), &help, *kind, samples)
            }
        }
    })
}

/// Writes nothing if there are no samples. The encoder adds `_total` to a counter's name.
fn family<'a>(
    out: &mut DescriptorEncoder,
    name: &str,
    help: &str,
    kind: Kind,
    mut samples: impl ExactSizeIterator<Item = (&'a Labels, impl EncodeCounterValue + EncodeGaugeValue)>,
) -> fmt::Result {
    if samples.len() == 0 {
        return Ok(());
    }
    let metric_type = if kind == Kind::Total { MetricType::Counter } else { MetricType::Gauge };
    let mut family = out.encode_descriptor(name, help, None, metric_type)?;
    samples.try_for_each(|(labels, value)| match kind {
        Kind::Total => ConstCounter::new(value).encode(family.encode_family(labels)?),
        Kind::Gauge => ConstGauge::new(value).encode(family.encode_family(labels)?),
    })
}
