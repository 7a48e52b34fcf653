//! Reports for people.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;

use shunt_stats::{Counter, Kind, Record};

use super::cells::{address_or, drops, packets, share, sum};
use super::entry::{Entry, Why};
use super::listing::Listing;
use crate::table::{Table, brief};

/// `per` is `/s` if the totals are rates.
pub(super) fn report(listings: &[Listing], per: &str, verbose: bool) -> String {
    let sections = listings.iter().flat_map(|listing| {
        [
            summary(listing, per),
            sockets(listing, per),
            reasons(listing),
            rings(listing, per),
            multiplexers(listing, per),
            groups(listing),
            if verbose { details(listing, per) } else { String::new() },
        ]
    });
    sections.filter(|section| !section.is_empty()).collect::<Vec<_>>().join("\n")
}

fn summary(listing: &Listing, per: &str) -> String {
    let Listing { pid, process, totals, count, .. } = listing;
    let ((fast, slow), (accelerated, all)) = (packets(totals), listing.socket_counts());
    let processes = if *count > 1 { format!(", {count} processes") } else { String::new() };
    let program = process.program.get();
    let mut text =
        format!("{program} (pid {pid}{processes}): {accelerated} of {all} sockets accelerated\n");
    let status = process.status.get();
    if !status.is_empty() {
        let _ = writeln!(text, "  {status}");
    }
    for ring in listing.rings.iter().filter(|ring| !ring.fallback.get().is_empty()) {
        let [interface, device] = [&ring.interface, &ring.device].map(|label| label.get());
        let _ = writeln!(text, "  {interface} fell back to {device}: {}", ring.fallback.get());
    }
    let traffic = listing.traffic();
    let [sent, received] = traffic.0.map(|it| format!("{} of {}", it.share(), brief(it.all())));
    let both = traffic.both().share();
    let _ = writeln!(text, "  bytes{per}: {both} accelerated; {sent} sent, {received} received");
    let _ =
        writeln!(text, "  packets{per}: {fast} accelerated ({}), {slow} kernel", share(fast, slow));
    let [adoptions, hand_backs, hits, sleeps, timeouts] = [
        &totals.adoptions,
        &totals.hand_backs,
        &process.spin_hits,
        &process.sleeps,
        &process.timeouts,
    ]
    .map(Counter::get);
    let _ = writeln!(text, "  adoptions{per}: {adoptions}, hand-backs{per}: {hand_backs}");
    let _ =
        writeln!(text, "  waits{per}: {hits} ended spinning, {sleeps} slept, {timeouts} timed out");
    let _ = writeln!(text, "  longest pause: {} us", process.longest_pause_us.get());
    text
}

/// A table whose `counted` headings are aligned to the right and end in `per`.
fn table_of_counts(before: &[&str], counted: &[&str], per: &str, after: &[&str]) -> Table {
    let counted: Vec<_> = counted.iter().map(|heading| format!(">{heading}{per}")).collect();
    let counted: Vec<_> = counted.iter().map(String::as_str).collect();
    Table::new(&[before, &counted, after].concat())
}

fn sockets(listing: &Listing, per: &str) -> String {
    let counted = ["TX", "RX", "BYTES", "KERNEL-TX", "KERNEL-RX", "BYTES", "DROPS", "RETR"];
    let labels = [">FD", "PROTO", "LOCAL", "REMOTE", "PATH"];
    let mut table = table_of_counts(&labels, &counted, per, &[">TX-SHARE", ">RX-SHARE"]);
    for socket in &listing.sockets {
        let labels = [
            descriptor(listing, socket),
            socket.protocol_name().into(),
            socket.ends[0].text_or("-"),
            socket.ends[1].text_or("-"),
            socket.path(),
        ];
        let numbers = [
            socket.tx_packets.get(),
            socket.rx_packets.get(),
            socket.bytes().accelerated,
            socket.kernel_tx_packets.get(),
            socket.kernel_rx_packets.get(),
            socket.bytes().kernel,
            drops(socket),
            socket.retransmissions.get(),
        ];
        let shares = socket.traffic().0.map(|bytes| bytes.share());
        table.row(labels.into_iter().chain(numbers.map(brief)).chain(shares));
    }
    table.to_string()
}

/// `7`; `1234/7` with its process, in a server of several; or `100x` for a sum.
fn descriptor(listing: &Listing, entry: &Entry) -> String {
    match entry.identity() {
        Some((fd, _)) if listing.count > 1 => format!("{}/{fd}", entry.pid),
        Some((fd, _)) => fd.to_string(),
        None => format!("{}x", entry.count),
    }
}

/// Explains each reason once, with what to do about it.
fn reasons(listing: &Listing) -> String {
    let (mut whys, mut notes) = (BTreeMap::new(), BTreeMap::<_, Vec<&Entry>>::new());
    for socket in &listing.sockets {
        let earlier = ["sends", "receives"].into_iter().zip(socket.earlier_whys());
        for (calls, why) in earlier.filter_map(|(calls, why)| Some((calls, why?))) {
            notes.entry(format!("{why} has kept some {calls}")).or_default().push(socket);
            whys.insert(why.to_string(), why);
        }
        if let Some(rule) = &socket.host_rule {
            notes.entry(format!("{rule} keeps traffic")).or_default().push(socket);
        }
        whys.extend(socket.whys().into_iter().flatten().map(|why| (why.to_string(), why)));
    }
    let explain = |(name, why): (String, Why)| {
        let advice = why.advice().map_or(String::new(), |advice| format!(" {advice}"));
        Some(format!("{name}: {}{advice}\n", why.sentence()?))
    };
    let note =
        |(note, sockets): (String, Vec<&Entry>)| match sockets.iter().map(|it| it.count).sum() {
            1_usize => format!("{note} of fd {} on the kernel.\n", descriptor(listing, sockets[0])),
            count => format!("{note} of {count} sockets on the kernel.\n"),
        };
    whys.into_iter().filter_map(explain).chain(notes.into_iter().map(note)).collect()
}

fn rings(listing: &Listing, per: &str) -> String {
    let counted = ["TX", "RX", "WQES", "TX-CQES", "RX-CQES", "ERRORS", "DROPS"];
    let mut table = table_of_counts(&["RING", "DEVICE"], &counted, per, &[">FREE-BUFFERS"]);
    for ring in &listing.rings {
        let numbers = [
            ring.tx_packets.get(),
            ring.rx_packets.get(),
            ring.send_wqes.get(),
            ring.send_completions.get(),
            ring.receive_completions.get(),
            ring.error_completions.get(),
            sum([
                &ring.receive_drops,
                &ring.drops_malformed,
                &ring.drops_checksum,
                &ring.drops_martian,
                &ring.drops_no_socket,
            ]),
        ];
        let buffers = format!("{}/{}", ring.free_buffers.get(), ring.total_buffers.get());
        let labels = [ring.interface.get(), ring.device.get()];
        table.row(labels.into_iter().chain(numbers.map(brief)).chain([buffers]));
    }
    table.to_string()
}

pub(super) fn multiplexers(listing: &Listing, per: &str) -> String {
    let counted = ["CALLS", "READY", "KERNEL-READY", "TIMEOUTS", "ERRORS", "SPIN-MS"];
    let mut table = table_of_counts(&["WAIT"], &counted, per, &[">HITS"]);
    for it in &listing.multiplexers {
        let ((call, fd), (hits, misses)) = (it.name(), it.hits_and_misses());
        let name = fd.map_or(call.into(), |fd| format!("{call} {fd}"));
        let numbers = [&it.calls, &it.ready, &it.kernel_ready, &it.timeouts, &it.errors];
        let numbers = numbers.map(Counter::get).into_iter().chain([it.spin_us.get() / 1000]);
        table.row([name].into_iter().chain(numbers.map(brief)).chain([share(hits, misses)]));
    }
    table.to_string()
}

pub(super) fn groups(listing: &Listing) -> String {
    let mut members = BTreeMap::<_, BTreeSet<_>>::new();
    for group in &listing.groups {
        let key = (address_or(&group.address, "-"), group.interface.get());
        members.entry(key).or_default().insert(group.fd.get());
    }
    let mut table = Table::new(&["GROUP", "INTERFACE", "FDS"]);
    for ((group, interface), fds) in members {
        table.row([group, interface, Vec::from_iter(fds.iter().map(u64::to_string)).join(",")]);
    }
    table.to_string()
}

/// Every counter of every socket and ring.
pub(super) fn details(listing: &Listing, per: &str) -> String {
    let sockets = listing.sockets.iter().map(|socket| {
        let handed_back = socket.last_hand_back.get();
        let handed_back = handed_back.map(|it| format!(", last handed back for {}", it.name()));
        format!(
            "fd {}, {} {} to {}, inode {}, {}{}\n{}",
            descriptor(listing, socket),
            socket.protocol_name(),
            socket.ends[0].text_or("-"),
            socket.ends[1].text_or("-"),
            socket.identity().map_or("-".into(), |(_, inode)| inode.to_string()),
            socket.path(),
            handed_back.unwrap_or_default(),
            numbers(&socket.record, per)
        )
    });
    let rings = listing.rings.iter().map(|ring| {
        format!("ring on {}, {}\n{}", ring.interface.get(), ring.device.get(), numbers(ring, per))
    });
    sockets.chain(rings).collect::<Vec<_>>().join("\n")
}

fn numbers<R: Record>(record: &R, per: &str) -> String {
    let cell = |field: &shunt_stats::Field<R>| {
        let name = format!("{}{}", field.name, if field.kind == Kind::Total { per } else { "" });
        format!("  {name:<22}{:>14}", (field.of)(record).get())
    };
    R::FIELDS.chunks(2).map(|pair| pair.iter().map(cell).collect::<String>() + "\n").collect()
}
