//! `shunt top`: rates in a terminal, the busiest sockets first.

use std::cmp::Reverse;
use std::collections::{HashMap, VecDeque};
use std::io::{IsTerminal, stdin, stdout};
use std::time::Duration;

use anyhow::{Result, ensure};
use ratatui::Frame;
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::{Alignment, Layout, Rect};
use ratatui::style::Style;
use ratatui::text::Line;
use ratatui::widgets::{RenderDirection, Row, Sparkline, Table};
use shunt_stats::Socket;

use super::cells::{Bytes, packets, share};
use super::entry::{End, Entry};
use super::listing::Listing;
use super::source::{Rates, Selection, period};
use super::sums::sum_up;
use super::terminal::Screen;
use crate::interrupt;
use crate::table::brief;

/// How many past rates the two graphs keep, and how many each socket does.
const HISTORY: usize = 240;
const SOCKET_HISTORY: usize = 8;
/// The first screen comes this soon, whatever the interval.
const FIRST_PAUSE: Duration = Duration::from_millis(200);
const HEADING: Style = Style::new().reversed();

#[derive(clap::Args)]
pub(crate) struct Arguments {
    #[command(flatten)]
    selection: Selection,
    /// The time between updates
    #[arg(short, long, value_name = "SECONDS", value_parser = period, default_value = "1")]
    interval: Duration,
    /// List each of a server's processes and each socket, without summing them up
    #[arg(short, long)]
    each: bool,
}

impl Arguments {
    pub(crate) fn run(mut self) -> Result<()> {
        ensure!(
            stdin().is_terminal() && stdout().is_terminal(),
            "top needs a terminal; `shunt stats --interval 1` does not"
        );
        self.selection.has_descendants = true;
        let mut rates = Rates::start(&self.selection)?;
        let mut view = View { nobody: self.selection.nobody(), ..View::default() };
        interrupt::catch();
        // Only changed cells are redrawn, so a message on standard error would stay on the screen.
        self.selection.quiet = true;
        let mut screen = Screen::enter()?;
        let mut pause = self.interval.min(FIRST_PAUSE);
        while !screen.quits_within(pause) {
            let listings = rates.next(&self.selection)?;
            view.update(if self.each { listings } else { sum_up(listings) });
            screen.draw(|frame| view.render(frame))?;
            pause = self.interval;
        }
        Ok(())
    }
}

#[derive(Default)]
struct View {
    /// The message to show in place of the tables while there is no process.
    nobody: String,
    rates: Vec<Listing>,
    accelerated: VecDeque<u64>,
    kernel: VecDeque<u64>,
    /// The recent rates of each row.
    sockets: HashMap<RowKey, VecDeque<u64>>,
}

/// What stays the same about a row from one screen to the next.
#[derive(PartialEq, Eq, Hash)]
enum RowKey {
    Socket { pid: u32, inode: u64 },
    Sum { pid: u32, ends: [End; 2], path: String },
}

impl RowKey {
    fn of(pid: u32, entry: &Entry) -> Self {
        match entry.identity() {
            Some((_, inode)) => Self::Socket { pid, inode },
            None => Self::Sum { pid, ends: entry.ends, path: entry.path() },
        }
    }
}

impl View {
    fn update(&mut self, rates: Vec<Listing>) {
        self.rates = rates;
        let (fast, slow) = (self.total(|it| packets(it).0), self.total(|it| packets(it).1));
        remember(&mut self.accelerated, fast, HISTORY);
        remember(&mut self.kernel, slow, HISTORY);
        let mut earlier = std::mem::take(&mut self.sockets);
        for Listing { pid, sockets, .. } in &self.rates {
            for socket in sockets {
                let key = RowKey::of(*pid, socket);
                let mut history = earlier.remove(&key).unwrap_or_default();
                remember(&mut history, activity(socket), SOCKET_HISTORY);
                self.sockets.insert(key, history);
            }
        }
    }

    fn total(&self, of: impl Fn(&Socket) -> u64) -> u64 {
        self.rates.iter().fold(0, |total, rate| total.saturating_add(of(&rate.totals)))
    }

    fn render(&self, frame: &mut Frame) {
        let area = frame.area();
        let listed = self.rates.len().min(usize::from(area.height / 4)) as u16;
        let [overview, processes, sockets] =
            Layout::vertical([Length(3), Length(1 + listed), Fill(1)]).spacing(1).areas(area);
        self.render_overview(frame, overview);
        if self.rates.is_empty() {
            frame.render_widget(self.nobody.as_str(), processes);
        } else {
            self.render_processes(frame, processes);
            self.render_sockets(frame, sockets);
        }
    }

    fn render_overview(&self, frame: &mut Frame, area: Rect) {
        let (fast, slow) = (self.total(|it| packets(it).0), self.total(|it| packets(it).1));
        let [title, fast_row, slow_row] = Layout::vertical([Length(1); 3]).areas(area);
        let [title, hint] = Layout::horizontal([Fill(1), Length(7)]).areas(title);
        let bytes =
            self.rates.iter().map(|it| it.traffic().both()).fold(Bytes::default(), Bytes::plus);
        let text = format!("shunt top   accelerated: {} of the bytes", bytes.share());
        frame.render_widget(Line::styled(text, HEADING), title);
        frame.render_widget(Line::styled("q quits", HEADING), hint);
        let peak = self.accelerated.iter().chain(&self.kernel).copied().max().unwrap_or(0);
        for (name, rate, history, row) in
            [("shunt", fast, &self.accelerated, fast_row), ("kernel", slow, &self.kernel, slow_row)]
        {
            let [label, graph] = Layout::horizontal([Length(24), Fill(1)]).areas(row);
            frame.render_widget(format!("{name:<7}{:>5} packets/s", brief(rate)), label);
            frame.render_widget(sparkline(history, peak), graph);
        }
    }

    fn render_processes(&self, frame: &mut Frame, area: Rect) {
        let columns = [
            Column::number("PID", 7),
            Column::text("PROGRAM", 15),
            Column::text("DEVICE", 7),
            Column::number("ADOPTED", 7),
            Column::number("SHARE", 6),
            Column::number("BYTES/s", 7),
            Column::number("DROPS/s", 7),
            Column::number("RETR/s", 6),
            Column::number("SPIN-HITS", 9),
        ];
        let mut rates: Vec<_> = self.rates.iter().collect();
        rates.sort_by_key(|rate| Reverse(activity(&rate.totals)));
        render_table(frame, area, columns, rates.into_iter().map(process_row).collect());
    }

    fn render_sockets(&self, frame: &mut Frame, area: Rect) {
        let spare = area.width.saturating_sub(80) / 2;
        let columns = [
            Column::number("PID", 7),
            Column::number("FD", 3),
            Column::text("SOCKET", 22 + spare.min(28)),
            Column::text("PATH", 18 + spare.min(30)),
            Column::number("SHARE", 6),
            Column::number("PKTS/s", 6),
            Column::number("RTT-us", 6),
        ];
        let mut sockets: Vec<_> = self
            .rates
            .iter()
            .flat_map(|it| it.sockets.iter().map(|socket| (it.pid, socket)))
            .collect();
        sockets.sort_by_key(|(_, socket)| Reverse(activity(socket)));
        sockets.truncate(area.height.into());
        let rows = sockets.iter().map(|(pid, socket)| socket_row(*pid, socket)).collect();
        let x = render_table(frame, area, columns, rows);
        for ((pid, socket), row) in sockets.into_iter().zip(area.rows().skip(1)) {
            let history = &self.sockets[&RowKey::of(pid, socket)];
            let graph = Rect { x, width: SOCKET_HISTORY as u16, ..row }.intersection(row);
            let peak = history.iter().copied().max().unwrap_or(0);
            frame.render_widget(sparkline(history, peak), graph);
        }
    }
}

fn process_row(listing: &Listing) -> [String; 9] {
    let Listing { pid, process, totals, rings, count, .. } = listing;
    let ((accelerated, all), bytes) = (listing.socket_counts(), listing.traffic().both());
    let overruns = rings.iter().map(|ring| ring.receive_drops.get());
    let times = if *count > 1 { format!("{count}x ") } else { String::new() };
    [
        pid.to_string(),
        times + &process.program.get(),
        rings.first().map_or("-".into(), |ring| ring.device.get()),
        format!("{accelerated}/{all}"),
        bytes.share(),
        brief(bytes.all()),
        brief(overruns.fold(totals.drops_buffer_full.get(), u64::saturating_add)),
        brief(totals.retransmissions.get()),
        share(process.spin_hits.get(), process.sleeps.get()),
    ]
}

fn socket_row(server: u32, socket: &Entry) -> [String; 7] {
    // A server's connections have their local port in common, and a client's their peer.
    let [local, remote] = socket.ends;
    let address = if remote.port().is_some() { remote } else { local }.text_or("-");
    let (pid, fd) = match socket.identity() {
        Some((fd, _)) => (socket.pid, fd.to_string()),
        None => (server, format!("{}x", socket.count)),
    };
    [
        pid.to_string(),
        fd,
        format!("{} {address}", socket.protocol_name()),
        socket.path(),
        socket.bytes().share(),
        brief(activity(socket)),
        Some(socket.rtt_us.get()).filter(|rtt| *rtt > 0).map_or("-".into(), brief),
    ]
}

struct Column {
    heading: &'static str,
    width: u16,
    alignment: Alignment,
}

impl Column {
    fn text(heading: &'static str, width: u16) -> Self {
        Self { heading, width, alignment: Alignment::Left }
    }

    fn number(heading: &'static str, least_width: u16) -> Self {
        Self { heading, width: least_width, alignment: Alignment::Right }
    }
}

/// Returns the x position after the last column.
///
/// A number that is cut short would mislead. So a column of numbers grows to fit its cells, and a
/// narrow terminal loses whole columns from the right.
fn render_table<const N: usize>(
    frame: &mut Frame,
    area: Rect,
    columns: [Column; N],
    rows: Vec<[String; N]>,
) -> u16 {
    let (mut widths, mut x) = (Vec::new(), area.x);
    for (index, column) in columns.iter().enumerate() {
        let numbers = rows.iter().filter(|_| column.alignment == Alignment::Right);
        let width = numbers.map(|row| row[index].len() as u16).fold(column.width, u16::max);
        widths.extend((x + width <= area.right()).then_some(width));
        x += width + 1;
    }
    let row = |cells: [String; N]| {
        let cells = cells.into_iter().zip(&columns).take(widths.len());
        Row::new(cells.map(|(cell, column)| Line::from(cell).alignment(column.alignment)))
    };
    let heading = row(columns.each_ref().map(|column| column.heading.into())).style(HEADING);
    frame
        .render_widget(Table::new(rows.into_iter().map(row), widths.clone()).header(heading), area);
    x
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

/// Bars with the newest value at the right. They are rounded up, so that only zero is blank.
fn sparkline(history: &VecDeque<u64>, peak: u64) -> Sparkline<'static> {
    const LEVELS: u64 = 8;
    let level =
        |value: &u64| (u128::from(*value) * u128::from(LEVELS)).div_ceil(peak.max(1).into()) as u64;
    let newest_first = history.iter().rev().map(level);
    Sparkline::default().data(newest_first).max(LEVELS).direction(RenderDirection::RightToLeft)
}
