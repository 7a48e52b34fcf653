//! A feed reaches a socket by two paths that lag by any amount, while its group comes and goes.

use std::collections::VecDeque;

use proptest::prelude::*;

use super::*;

const MICROSECOND: u64 = 1_000;

#[derive(Clone, Copy, Debug)]
enum Step {
    Send(u16),
    /// The kernel gets one datagram as far as the socket's filter.
    Deliver,
    Poll,
    Read,
    Wait(u64),
    Steer {
        whole: bool,
    },
    Release,
}

#[derive(Clone, Copy, Debug)]
struct Sent {
    source: Source,
    number: u64,
    at: u64,
}

struct Host {
    groups: Box<Groups>,
    key: GroupKey,
    now: u64,
    /// A card stamps at the wire and the kernel when it delivers. Otherwise they share one stamp.
    is_card: bool,
    /// Every datagram has the same bytes.
    repeats: bool,
    filter: Vec<Selector>,
    sent: Vec<Sent>,
    in_kernel: VecDeque<Sent>,
    socket: VecDeque<(Sent, u64)>,
    ring: VecDeque<Sent>,
    received: Vec<u64>,
}

impl Host {
    fn new(is_card: bool, repeats: bool) -> Self {
        Self {
            groups: Groups::new(),
            key: GroupKey { address: Ip::v4([239, 0, 0, 1]), interface: 2 },
            now: 10 * LONGEST_LAG,
            is_card,
            repeats,
            filter: Vec::new(),
            sent: Vec::new(),
            in_kernel: VecDeque::new(),
            socket: VecDeque::new(),
            ring: VecDeque::new(),
            received: Vec::new(),
        }
    }

    fn fingerprint(&self, sent: Sent) -> u64 {
        1 + u64::from(sent.source.1) + if self.repeats { 0 } else { 10 * sent.number }
    }

    fn stamp(&self, at: u64) -> Stamp {
        if self.is_card { Stamp::Card(at) } else { Stamp::Kernel(at) }
    }

    fn play(&mut self, step: Step) {
        self.now += 5 * MICROSECOND;
        match step {
            Step::Send(port) => {
                let (source, number) = ((Ip::v4([10, 0, 0, 2]), port), self.sent.len() as u64);
                let sent = Sent { source, number, at: self.now };
                self.sent.push(sent);
                self.in_kernel.push_back(sent);
                self.ring.extend(self.groups.has(self.key).then_some(sent));
            }
            Step::Deliver => self.deliver(),
            Step::Poll => self.poll(),
            Step::Read => self.read(),
            Step::Wait(nanos) => {
                // Nothing lags for that long.
                self.finish_deliveries();
                self.now += nanos;
            }
            Step::Steer { whole } => self.steer(whole),
            Step::Release => self.release(),
        }
        if let Some(filter) = self.groups.next_filter(self.now) {
            self.groups.filter_grew(&filter, self.now);
            self.filter = filter;
        }
    }

    fn deliver(&mut self) {
        let Some(sent) = self.in_kernel.pop_front() else { return };
        let drops = |&(_, source): &Selector| source.is_none_or(|it| it == sent.source);
        if !self.filter.iter().any(drops) {
            self.socket.push_back((sent, if self.is_card { self.now } else { sent.at }));
        }
    }

    fn finish_deliveries(&mut self) {
        (0..self.in_kernel.len()).for_each(|_| self.deliver());
    }

    fn poll(&mut self) {
        let Some(sent) = self.ring.pop_front() else { return };
        let (fingerprint, stamp) = (self.fingerprint(sent), self.stamp(sent.at));
        let copy = Sighting { fingerprint, system_time: sent.at, ..Sighting::default() };
        if self.groups.accept_simply(self.key, sent.source, copy)
            || self.groups.accept_from_ring(self.key, sent.source, copy, stamp)
        {
            self.received.push(sent.number);
        }
    }

    fn read(&mut self) {
        let Some((sent, stamp)) = self.socket.pop_front() else { return };
        let (group, fingerprint) = (self.key.address, self.fingerprint(sent));
        let copy = KernelCopy { group, interface: None, source: sent.source, fingerprint, stamp };
        self.groups.pass(stamp);
        let is_checked = self.groups.overlaps() && self.groups.may_have_copy(stamp);
        if !(is_checked && self.groups.is_second_from_kernel(&copy)) {
            is_checked.then(|| self.groups.accept_from_kernel(&copy));
            self.received.push(sent.number);
        }
    }

    /// Steers the sender of the kernel's next datagram, as a receive does after it has polled.
    fn steer(&mut self, whole: bool) {
        (0..self.ring.len()).for_each(|_| self.poll());
        let Some(&(sent, _)) = self.socket.front() else { return };
        let is_new = !self.groups.has(self.key);
        if !self.groups.admits(self.key, sent.source) {
            let source = (!(whole && is_new)).then_some(sent.source);
            self.groups.admit((self.key, source), 0, Delivery::Shared, self.now);
        }
    }

    fn release(&mut self) {
        // Removing a card's rule takes longer than an interrupt.
        self.filter.clear();
        self.groups.filter_shrank(|_| true, self.now);
        if self.is_card {
            self.finish_deliveries();
        }
        (0..self.ring.len()).for_each(|_| self.poll());
        let stamp: fn(u64) -> Stamp = if self.is_card { Stamp::Card } else { Stamp::Kernel };
        self.groups.remove(|_| true, self.now, |copy| Some(stamp(copy.system_time)));
    }

    fn finish(mut self) -> (Vec<u64>, Vec<u64>) {
        self.finish_deliveries();
        (0..self.ring.len()).for_each(|_| self.poll());
        (0..self.socket.len()).for_each(|_| self.read());
        self.received.sort_unstable();
        (self.received, self.sent.iter().map(|sent| sent.number).collect())
    }
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let step = prop_oneof![
        8 => (0..3_u16).prop_map(Step::Send),
        8 => Just(Step::Deliver),
        8 => Just(Step::Poll),
        6 => Just(Step::Read),
        1 => prop::sample::select(&[LONGEST_LAG / 3, 2 * LONGEST_LAG][..]).prop_map(Step::Wait),
        3 => any::<bool>().prop_map(|whole| Step::Steer { whole }),
        1 => Just(Step::Release),
    ];
    prop::collection::vec(step, 0..300)
}

proptest! {
    #[test]
    fn each_datagram_comes_once_however_the_paths_lag(
        steps in steps(),
        (is_card, repeats) in prop::sample::select(&[(false, false), (false, true), (true, false)][..]),
    ) {
        let mut host = Host::new(is_card, repeats);
        steps.into_iter().for_each(|step| host.play(step));
        let (received, sent) = host.finish();
        prop_assert_eq!(received, sent);
    }
}

#[test]
fn a_sender_is_filtered_at_its_first_pair_and_the_group_when_its_rule_is_old() {
    use Step::*;
    let mut host = Host::new(false, false);
    let source = (Ip::v4([10, 0, 0, 2]), 1);
    for step in [Send(1), Deliver, Steer { whole: true }, Read, Send(1), Poll, Deliver] {
        host.play(step);
    }
    assert_eq!(host.filter, []);

    host.play(Read);
    assert_eq!(host.filter, [(host.key, Some(source))]);

    [Wait(LONGEST_LAG), Send(2), Poll].into_iter().for_each(|step| host.play(step));
    assert!(host.filter.contains(&(host.key, None)) && host.groups.is_simple);
}

#[test]
fn a_silent_group_is_filtered_at_once() {
    let mut host = Host::new(false, false);
    for step in [Step::Send(1), Step::Deliver, Step::Steer { whole: true }] {
        host.play(step);
    }

    host.groups.note_idle_kernel(SILENCE - 1);
    assert_eq!(host.groups.next_filter(host.now), None);

    host.groups.note_idle_kernel(SILENCE);
    assert_eq!(host.groups.next_filter(host.now), Some(vec![(host.key, None)]));
}

#[test]
fn a_refused_filter_is_tried_again_with_half_of_what_was_new() {
    let mut groups = Groups::new();
    let key = |n| GroupKey { address: Ip::v4([239, 0, 0, n]), interface: 2 };
    for n in 0..100 {
        groups.admit((key(n), None), 0, Delivery::Shared, 0);
    }

    let wanted = groups.next_filter(LONGEST_LAG).unwrap();
    let leaving = groups.filter_refused(wanted.len());

    assert_eq!((leaving.len(), groups.capacity), (100, 50));
}
