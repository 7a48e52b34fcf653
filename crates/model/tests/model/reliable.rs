//! Reliable connections, between two cards and within one.

use shunt_model::{
    Access, Address, Card, Config, Connection, Event, Fault, MemoryPort, QpKind, Route,
};
use shunt_netns::eventually;

use crate::driver::{BASE, BUFFERS, Cqe, Driver, MEMORY_LEN, Scratch, inline, terminator};

const WRITE: u8 = 0x08;
const WRITE_WITH_IMMEDIATE: u8 = 0x09;
const SEND: u8 = 0x0a;
const SEND_WITH_IMMEDIATE: u8 = 0x0b;
const READ: u8 = 0x10;
/// More than three of the fabric's chunks.
const LONG: usize = 100_001;

/// A QP in RTS on host 1 or 2 of a fabric.
pub(crate) fn host(fabric: &Scratch, number: u8, roce: bool, kind: QpKind) -> Driver {
    let mut card = Card::new(Config::default(), MemoryPort::pair(1500).unwrap().0).unwrap();
    let lid = if roce { 0 } else { number.into() };
    card.join_fabric(Address { lid, mac: [number; 6], gids: vec![[number; 16]] }, Some(&fabric.0))
        .unwrap();
    let mut driver = Driver::in_reset(card, kind, 63, 64);
    driver.start();
    driver
}

fn connect(driver: &mut Driver, route: Route, remote_qp: u32) {
    *connection(driver) = Connection {
        access: Access(6),
        route,
        remote_qp,
        mtu: 1024,
        send_psn: 0xff_fffe,
        receive_psn: 0xff_fffe,
        timeout: 1,
        retries: 3,
        rnr_retries: 7,
        rnr_timer: 1,
        q_key: 0,
    };
}

fn connection(driver: &mut Driver) -> &mut Connection {
    driver.card.connection(driver.qp.number).unwrap()
}

struct Pair {
    near: Driver,
    far: Driver,
    _fabric: Scratch,
}

impl Pair {
    fn new(name: &str, roce: bool) -> Self {
        let fabric = Scratch::new(name);
        let kind = QpKind::Reliable { scatter_to_cqe: false };
        let [mut near, mut far] = [1, 2].map(|number| host(&fabric, number, roce, kind));
        let route = |to: u8| {
            if roce { Route::Roce { gid: [to; 16], mac: [to; 6] } } else { Route::Lid(to.into()) }
        };
        connect(&mut near, route(2), far.qp.number);
        connect(&mut far, route(1), near.qp.number);
        far.memory().fill(0);
        Self { near, far, _fabric: fabric }
    }

    fn post(&mut self, opcode: u8, body: &[&[u8]]) {
        let mut wqe = self.near.wqe(opcode, body);
        wqe[12..16].copy_from_slice(&[1, 2, 3, 4]);
        self.near.post(&wqe);
    }

    fn finish(&mut self) -> Cqe {
        eventually(|| {
            self.far.card.before_poll();
            self.near.poll()
        })
    }

    fn syndrome_of(&mut self, opcode: u8, body: &[&[u8]]) -> u8 {
        self.post(opcode, body);
        self.finish().summary().2
    }
}

fn remote(key: u32, offset: usize) -> Vec<u8> {
    [&(BASE + offset as u64).to_be_bytes()[..], &key.to_be_bytes(), &[0; 4]].concat()
}

#[test]
fn all_five_operations_move_their_bytes() {
    for roce in [false, true] {
        let mut pair = Pair::new("operations", roce);
        let (key, source) = (pair.far.key, pair.near.memory()[1..][..LONG].to_vec());
        let gather =
            [pair.near.pointer(1, 40_000), pair.near.pointer(40_001, LONG - 40_000)].concat();
        for (opcode, arrives_as) in [(SEND, 2), (SEND_WITH_IMMEDIATE, 3), (WRITE_WITH_IMMEDIATE, 1)]
        {
            pair.far.memory().fill(0);
            pair.far.post_receive_wqe(
                &[pair.far.pointer(0, 50_000), pair.far.pointer(50_000, 60_000)].concat(),
            );
            let target = if opcode == WRITE_WITH_IMMEDIATE { remote(key, 0) } else { Vec::new() };
            assert_eq!(pair.syndrome_of(opcode, &[&target, &gather]), 0);
            let cqe = pair.far.poll().unwrap();
            assert_eq!((cqe.summary().0, cqe.word(44) as usize), (arrives_as, LONG));
            assert!(opcode == SEND || cqe.word(36) == 0x0102_0304);
            assert!(pair.far.memory()[..LONG] == source && pair.far.memory()[LONG] == 0);
        }

        assert_eq!(pair.syndrome_of(WRITE, &[&remote(key, LONG), &inline(b"end")]), 0);
        pair.post(READ, &[&remote(key, 0), &pair.near.pointer(BUFFERS, LONG + 3)]);
        assert_eq!(pair.finish().word(44) as usize, LONG + 3);
        assert!(pair.near.memory()[BUFFERS..][..LONG + 3] == [&source[..], b"end"].concat());
        assert_eq!(pair.far.poll(), None);
    }
}

#[test]
fn remote_access_is_checked_before_any_byte_moves() {
    type Target = fn(&mut Driver) -> Vec<u8>;
    let targets: [Target; 5] = [
        |far| remote(far.key + 1, 0),
        |far| remote(far.key, MEMORY_LEN - LONG + 1),
        |far| remote(far.register_again(0, Access::LOCAL_WRITE), 0),
        |far| remote(far.register_again(1, Access(7)), 0),
        |far| {
            connection(far).access = Access::READ_ONLY;
            remote(far.key, 0)
        },
    ];
    for (opcode, target) in targets.into_iter().flat_map(|target| [(WRITE, target), (READ, target)])
    {
        let mut pair = Pair::new("access", false);
        let target = target(&mut pair.far);
        assert_eq!(pair.syndrome_of(opcode, &[&target, &pair.near.pointer(1, LONG)]), 0x13);
        assert!(pair.far.memory().iter().all(|byte| *byte == 0) && pair.near.memory()[1] == 1);
        assert_eq!(pair.far.card.take_event(), Some(Event::QpFatal(pair.far.qp.number)));
    }
}

#[test]
fn a_send_waits_for_the_receiver_only_as_often_as_allowed() {
    let mut pair = Pair::new("not-ready", false);
    pair.post(SEND, &[&inline(b"patient")]);
    for _ in 0..50 {
        pair.far.card.before_poll();
        assert_eq!(pair.near.poll(), None);
    }
    pair.far.post_receives(1);
    assert_eq!(pair.finish().summary(), (0, 0, 0));
    let cqe = pair.far.poll().unwrap();
    assert_eq!(pair.far.received(cqe), b"patient");

    connection(&mut pair.near).rnr_retries = 2;
    assert_eq!(pair.syndrome_of(SEND, &[&inline(b"hasty")]), 0x16);
}

#[test]
fn a_message_too_long_for_its_buffer_fails_both_ends() {
    let mut pair = Pair::new("too-long", false);
    pair.far.post_receive_wqe(&[pair.far.pointer(0, 9), terminator()].concat());
    assert_eq!(pair.syndrome_of(SEND, &[&pair.near.pointer(0, 10)]), 0x12);
    assert_eq!(pair.far.summaries(), [(14, 0, 0x01)]);
}

#[test]
fn a_wrong_address_or_sequence_number_exhausts_the_retries() {
    let mistakes: [fn(&mut Connection); 6] = [
        |it| it.route = Route::Lid(2),
        |it| it.route = Route::Roce { gid: [2; 16], mac: [9; 6] },
        |it| it.route = Route::Roce { gid: [9; 16], mac: [2; 6] },
        |it| it.remote_qp += 1,
        |it| it.remote_qp += 1 << 16,
        |it| it.send_psn = 5,
    ];
    for mistake in mistakes {
        let mut pair = Pair::new("unreachable", true);
        mistake(connection(&mut pair.near));
        assert_eq!(pair.syndrome_of(WRITE, &[&remote(pair.far.key, 0), &inline(&[1])]), 0x15);
    }
}

#[test]
fn lost_requests_are_repeated() {
    let mut pair = Pair::new("lossy", false);
    pair.far.card.inject(Fault::DropReceived(2));
    assert_eq!(pair.syndrome_of(WRITE, &[&remote(pair.far.key, 0), &inline(&[1])]), 0);
    assert_eq!(pair.far.memory()[0], 1);
}

#[test]
fn a_qp_talks_to_itself_and_short_messages_arrive_inside_the_cqe() {
    let fabric = Scratch::new("loopback");
    let mut driver = host(&fabric, 1, true, QpKind::Reliable { scatter_to_cqe: true });
    let own = driver.qp.number;
    connect(&mut driver, Route::Loopback, own);
    driver.post_receives(1);
    driver.post(&driver.wqe(SEND, &[&inline(b"short")]));
    let cqe = driver.poll().unwrap();
    assert_eq!((cqe.0[63] >> 2 & 3, &cqe.0[..5], driver.memory()[BUFFERS]), (1, &b"short"[..], 0));

    driver.post(&driver.wqe(READ, &[&remote(driver.key, 0), &inline(&[0])]));
    assert_eq!(driver.summaries(), [(0, 0, 0), (13, 1, 0x02)]);
}
