//! `shunt top`: rates in a terminal, the busiest sockets first.

use std::cmp::Reverse;
use std::collections::{HashMap, VecDeque};
use std::io::{IsTerminal, stdin, stdout};
use std::time::Duration;

use anyhow::{Result, ensure};
use shunt_stats::{Record, Snapshot, Socket};

use super::cells::{address_or, packets, path, share, sum};
use super::source::{Rates, Selection, period};
use super::terminal::{Line, Screen, fit};
use crate::interrupt;
use crate::table::brief;

/// How many past rates the two graphs keep, and how many each socket does.
const HISTORY: usize = 240;
const SOCKET_HISTORY: usize = 8;
/// The first screen comes this soon, whatever the interval.
const FIRST_PAUSE: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
pub(crate) struct Arguments {
    #[command(flatten)]
    selection: Selection,
    /// The time between updates
    #[arg(short, long, value_name = "SECONDS", value_parser = period, default_value = "1")]
    interval: Duration,
}

impl Arguments {
    pub(crate) fn run(self) -> Result<()> {
        ensure!(
            stdin().is_terminal() && stdout().is_terminal(),
            "top needs a terminal; `shunt stats --interval 1` does not"
        );
        let mut rates = Rates::start(&self.selection)?;
        let mut view = View { nobody: self.selection.nobody(), ..View::default() };
        interrupt::catch();
        let screen = Screen::enter()?;
        let mut pause = self.interval.min(FIRST_PAUSE);
        while !screen.quits_within(pause) {
            view.update(rates.next(&self.selection)?);
            let (width, height) = screen.size();
            screen.draw(&view.lines(width, height), width)?;
            pause = self.interval;
        }
        Ok(())
    }
}

#[derive(Default)]
struct View {
    /// Stands in for the tables while there is no process.
    nobody: String,
    rates: Vec<Snapshot>,
    accelerated: VecDeque<u64>,
    kernel: VecDeque<u64>,
    /// By pid and the socket's serial number.
    sockets: HashMap<(u32, u64), VecDeque<u64>>,
}

impl View {
    fn update(&mut self, rates: Vec<Snapshot>) {
        self.rates = rates;
        let (fast, slow) = (self.total(|it| packets(it).0), self.total(|it| packets(it).1));
        remember(&mut self.accelerated, fast, HISTORY);
        remember(&mut self.kernel, slow, HISTORY);
        let mut earlier = std::mem::take(&mut self.sockets);
        for Snapshot { pid, sockets, .. } in &self.rates {
            for socket in sockets {
                let key = (*pid, socket.serial().get());
                let mut history = earlier.remove(&key).unwrap_or_default();
                remember(&mut history, activity(socket), SOCKET_HISTORY);
                self.sockets.insert(key, history);
            }
        }
    }

    fn total(&self, of: impl Fn(&Socket) -> u64) -> u64 {
        self.rates.iter().fold(0, |total, rate| total.saturating_add(of(&rate.totals)))
    }

    /// Exactly `height` lines.
    fn lines(&self, width: usize, height: usize) -> Vec<Line> {
        let mut lines = self.overview(width);
        if self.rates.is_empty() {
            lines.push(Line::Plain(self.nobody.clone()));
        } else {
            lines.extend(self.processes(height / 4));
            lines.push(Line::Plain(String::new()));
            lines.extend(self.busiest(width, height.saturating_sub(lines.len() + 1)));
        }
        lines.resize(height, Line::Plain(String::new()));
        lines
    }

    fn overview(&self, width: usize) -> Vec<Line> {
        let (fast, slow) = (self.total(|it| packets(it).0), self.total(|it| packets(it).1));
        let title = format!("shunt top   accelerated: {}", share(fast, slow));
        let peak = self.accelerated.iter().chain(&self.kernel).copied().max().unwrap_or(0);
        let graph = |name: &str, rate, history| {
            let sparks = sparkline(history, peak, width.saturating_sub(24));
            Line::Plain(format!("{name:<7}{:>5} packets/s  {sparks}", brief(rate)))
        };
        vec![
            Line::Heading(format!("{}q quits", fit(&title, width.saturating_sub(7)))),
            graph("shunt", fast, &self.accelerated),
            graph("kernel", slow, &self.kernel),
            Line::Plain(String::new()),
        ]
    }

    fn processes(&self, most: usize) -> Vec<Line> {
        let row = |[pid, name, device, sockets, bytes, drops, resent, spin]: [&str; 8]| {
            let (name, device) = (fit(name, 15), fit(device, 7));
            format!(
                "{pid:>7} {name} {device} {sockets:>11} {bytes:>8} {drops:>8} {resent:>7} {spin:>9}"
            )
        };
        let headings =
            ["PID", "PROGRAM", "DEVICE", "ADOPTED", "BYTES/s", "DROPS/s", "RETR/s", "SPIN-HITS"];
        let mut lines = vec![Line::Heading(row(headings))];
        let mut rates: Vec<_> = self.rates.iter().collect();
        rates.sort_by_key(|rate| Reverse(activity(&rate.totals)));
        for Snapshot { pid, process, totals, sockets, rings, .. } in rates.into_iter().take(most) {
            let adopted = sockets.iter().filter(|socket| socket.accelerated()).count();
            let overruns = rings.iter().map(|ring| ring.receive_drops.get());
            let bytes = [
                &totals.tx_bytes,
                &totals.rx_bytes,
                &totals.kernel_tx_bytes,
                &totals.kernel_rx_bytes,
            ];
            let cells = [
                pid.to_string(),
                process.program.get(),
                rings.first().map_or("-".into(), |ring| ring.device.get()),
                format!("{adopted}/{}", sockets.len()),
                brief(sum(bytes)),
                brief(overruns.fold(totals.drops_buffer_full.get(), u64::saturating_add)),
                brief(totals.retransmissions.get()),
                share(process.spin_hits.get(), process.sleeps.get()),
            ];
            lines.push(Line::Plain(row(cells.each_ref().map(|cell| &**cell))));
        }
        lines
    }

    fn busiest(&self, width: usize, most: usize) -> Vec<Line> {
        let spare = width.saturating_sub(80);
        let (address_width, path_width) = (24 + (spare / 2).min(26), 18 + (spare / 2).min(12));
        let row = |[pid, fd, address, path, rate, rtt, sparks]: [&str; 7]| {
            let (address, path) = (fit(address, address_width), fit(path, path_width));
            format!("{pid:>7} {fd:>4} {address} {path} {rate:>6} {rtt:>6} {sparks}")
        };
        let mut lines =
            vec![Line::Heading(row(["PID", "FD", "SOCKET", "PATH", "PKTS/s", "RTT-us", ""]))];
        let mut sockets: Vec<_> = self
            .rates
            .iter()
            .flat_map(|it| it.sockets.iter().map(|socket| (it.pid, socket)))
            .collect();
        sockets.sort_by_key(|(_, socket)| Reverse(activity(socket)));
        for (pid, socket) in sockets.into_iter().take(most) {
            let history = &self.sockets[&(pid, socket.serial().get())];
            let address = address_or(&socket.remote, &address_or(&socket.local, "-"));
            let cells = [
                pid.to_string(),
                socket.fd.get().to_string(),
                format!("{} {address}", socket.protocol_name()),
                path(socket),
                brief(activity(socket)),
                Some(socket.rtt_us.get()).filter(|rtt| *rtt > 0).map_or("-".into(), brief),
                sparkline(history, history.iter().copied().max().unwrap_or(0), SOCKET_HISTORY),
            ];
            lines.push(Line::Plain(row(cells.each_ref().map(|cell| &**cell))));
        }
        lines
    }
}

fn activity(socket: &Socket) -> u64 {
    let (fast, slow) = packets(socket);
    fast.saturating_add(slow)
}

fn remember(history: &mut VecDeque<u64>, value: u64, most: usize) {
    if history.len() == most {
        history.pop_front();
    }
    history.push_back(value);
}

/// The last `width` values as bars, the newest at the right. Only zero is blank.
fn sparkline(history: &VecDeque<u64>, peak: u64, width: usize) -> String {
    const BARS: [char; 9] = [' ', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
    let bar =
        |value: &u64| BARS[(u128::from(*value) * 8).div_ceil(peak.max(1).into()).min(8) as usize];
    let bars: String = history.iter().skip(history.len().saturating_sub(width)).map(bar).collect();
    format!("{bars:>width$}")
}
