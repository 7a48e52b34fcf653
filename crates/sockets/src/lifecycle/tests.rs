//! Every event in every state, and then the timing of the transitions that have one.

use super::*;

const WARM_UP: u32 = 8;
const DELAY: u64 = 5 * MILLISECOND;
const NOW: u64 = 100 * SECOND;
const AUTO: Event = Event::Named(Ok(Adopt::Auto));

fn after(events: &[Event]) -> Lifecycle {
    let mut lifecycle = Lifecycle::new(Timing { warm_up: WARM_UP, first_delay: DELAY });
    events.iter().for_each(|&event| _ = lifecycle.handle(event, NOW));
    lifecycle
}

fn ready() -> Lifecycle {
    after(&[AUTO, Event::Carried(WARM_UP)])
}

fn adopted() -> Lifecycle {
    after(&[AUTO, Event::Carried(WARM_UP), Event::Adopted])
}

fn refused(obstacle: impl Into<Obstacle>) -> Event {
    Event::Refused(obstacle.into(), Occasion::Receiving)
}

/// A state's initial. `Leaving` is followed by where it leads.
fn letter(state: State) -> &'static str {
    match state {
        State::Ineligible(_) => "I",
        State::WarmingUp { .. } => "W",
        State::BackingOff { .. } => "B",
        State::Adopted { .. } => "A",
        State::Leaving { next: Afterwards::Retry, .. } => "L",
        State::Leaving { next: Afterwards::Ineligible, .. } => "LI",
        State::Leaving { next: Afterwards::Disabled, .. } => "LD",
        State::Disabled(_) => "D",
    }
}

#[test]
fn being_busy_hides_no_lasting_cause() {
    let shown = |cause: Reason| after(&[AUTO, refused(cause), refused(Obstacle::Busy)]).reason();

    for cause in [Reason::Nat, Reason::Blocked, Reason::Interface, Reason::SocketOption] {
        assert_eq!(shown(cause), Some(cause));
    }
    // This is checked first, so it has passed.
    assert_eq!(shown(Reason::Bulk), Some(Reason::Busy));
}

#[test]
fn every_event_in_every_state() {
    let (loopback, stdio) = (Event::Named(Err(Reason::Loopback)), Event::Disabled(Reason::Stdio));
    let postponed = Event::HandBackRefused(Reason::Quiet);
    let ways_in: [(&str, &[Event]); 8] = [
        ("I", &[]),
        ("W", &[AUTO]),
        ("B", &[AUTO, refused(Reason::Nat)]),
        ("A", &[AUTO, Event::Adopted]),
        ("L", &[AUTO, Event::Adopted, postponed]),
        ("LI", &[AUTO, Event::Adopted, loopback]),
        ("LD", &[AUTO, Event::Adopted, stdio]),
        ("D", &[stdio]),
    ];
    // Each row gives the next state from:           I  W  B  A  L  LI LD D
    let table = [
        (AUTO, /*                               */ "W  W  W  A  L  LI LD D"),
        (Event::Named(Ok(Adopt::Always)), /*    */ "W  W  W  A  L  LI LD D"),
        (Event::Named(Ok(Adopt::Never)), /*     */ "I  I  I  LI LI LI LD D"),
        (loopback, /*                           */ "I  I  I  LI LI LI LD D"),
        (Event::LikelyShort, /*                 */ "I  W  B  A  L  LI LD D"),
        (Event::Carried(1), /*                  */ "I  W  B  A  L  LI LD D"),
        (refused(Obstacle::Busy), /*            */ "I  W  W  A  L  LI LD D"),
        (refused(Reason::Nat), /*               */ "I  B  B  A  L  LI LD D"),
        (Event::Deferred(NOW + 1), /*           */ "I  B  B  A  L  LI LD D"),
        (Event::Adopted, /*                     */ "I  A  A  A  L  LI LD D"),
        (postponed, /*                          */ "I  W  B  L  L  LI LD D"),
        (Event::HandedBack(Reason::Quiet), /*   */ "I  W  B  W  W  I  D  D"),
        (Event::HandedBack(Reason::Splice), /*  */ "I  W  B  B  B  I  D  D"),
        (Event::HandedBack(Reason::Closing), /* */ "I  W  B  D  D  D  D  D"),
        (stdio, /*                              */ "D  D  D  LD LD LD LD D"),
        (Event::Forked, /*                      */ "I  W  B  W  W  I  D  D"),
    ];
    for (event, row) in table {
        let next = ways_in.map(|(from, way_in)| {
            let mut lifecycle = after(way_in);
            assert_eq!(letter(lifecycle.state), from);
            lifecycle.handle(event, NOW);
            letter(lifecycle.state)
        });
        assert_eq!(next[..], row.split_whitespace().collect::<Vec<_>>(), "{event:?}");
    }
}

#[test]
fn adoption_is_due_after_the_warm_up_or_at_once_if_a_rule_says_so() {
    assert_eq!(after(&[]).due_at(), None);
    assert_eq!(after(&[AUTO, Event::Carried(WARM_UP - 1)]).due_at(), None);
    assert_eq!(ready().due_at(), Some(0));
    let immediate = after(&[Event::Named(Ok(Adopt::Always))]);
    assert_eq!((immediate.due_at(), immediate.is_immediate()), (Some(0), true));
    assert_eq!(adopted().due_at(), None);
}

#[test]
fn each_obstacle_has_its_delay_and_its_reason() {
    use Occasion::*;
    let cases = [
        (Obstacle::Busy, Receiving, 0, Reason::Busy),
        (Obstacle::Busy, AfterHold, NOW + DELAY, Reason::Busy),
        (Obstacle::UnseenWaiter, Sending, 0, Reason::UnseenWaiter),
        (Obstacle::NotConnected, Named, 0, Reason::NotConnected),
        (Obstacle::NotConnected, Sending, NOW + DELAY, Reason::NotConnected),
        (Obstacle::Opening, Sending, NOW + MILLISECOND, Reason::Opening),
        (Obstacle::Shared, Sending, NOW + DELAY, Reason::Shared),
        (Obstacle::Heirs(Reason::Epoll), Sending, NOW + HEIRS_RETRY, Reason::Epoll),
        (Reason::Nat.into(), Named, NOW + DELAY, Reason::Nat),
    ];
    for (obstacle, occasion, due, reason) in cases {
        let mut lifecycle = ready();
        assert_eq!(lifecycle.handle(Event::Refused(obstacle, occasion), NOW), None);
        assert_eq!(
            (lifecycle.due_at(), lifecycle.reason()),
            (Some(due), Some(reason)),
            "{obstacle:?}"
        );
    }
}

#[test]
fn a_lasting_obstacle_is_retried_ever_less_often_up_to_ten_seconds() {
    let mut lifecycle = ready();
    let mut next_delay = || {
        lifecycle.handle(refused(Reason::Nat), NOW);
        lifecycle.due_at().unwrap() - NOW
    };
    let delays: Vec<_> = (0..100).map(|_| next_delay()).collect();
    assert_eq!(delays[..3], [DELAY, 2 * DELAY, 4 * DELAY]);
    assert_eq!(delays[11..], [LONGEST_BACK_OFF; 89]);
}

#[test]
fn every_fourth_send_that_finds_the_kernel_busy_is_held() {
    let mut lifecycle = ready();
    let busy = Event::Refused(Obstacle::Busy, Occasion::Sending);
    let held = (1..=9).filter(|_| lifecycle.handle(busy, NOW) == Some(Action::HoldWrites));
    assert_eq!(held.collect::<Vec<_>>(), [4, 8]);
}

#[test]
fn the_cause_of_a_hand_back_decides_the_wait_and_the_warm_up() {
    let cases = [
        (Reason::Migrating, 0, 0),
        (Reason::Stopped, 0, 0),
        (Reason::Quiet, 0, WARM_UP),
        (Reason::PathChanged, NOW + DELAY, PROBATION),
        (Reason::Stalled, NOW + DELAY, PROBATION),
        (Reason::Crowded, NOW + LONGEST_BACK_OFF, WARM_UP),
        (Reason::SocketOption, NOW + DELAY, WARM_UP),
    ];
    for (cause, due, warm_up) in cases {
        let mut lifecycle = adopted();
        lifecycle.handle(Event::HandedBack(cause), NOW);
        let mut messages = 0;
        while lifecycle.due_at().is_none() && messages < 100 {
            lifecycle.handle(Event::Carried(1), NOW);
            messages += 1;
        }
        assert_eq!(
            (lifecycle.due_at(), messages, lifecycle.reason()),
            (Some(due), warm_up, Some(cause))
        );
    }
}

#[test]
fn cores_that_stay_crowded_are_tried_ever_less_often() {
    let (mut lifecycle, mut now) = (ready(), NOW);
    let waits = [1, 1, 1, 1, 1, 60].map(|adopted_for| {
        lifecycle.handle(Event::Adopted, now);
        let left_at = now + adopted_for * SECOND;
        lifecycle.handle(Event::HandedBack(Reason::Crowded), left_at);
        lifecycle.handle(Event::Carried(WARM_UP), 0);
        now = lifecycle.due_at().unwrap();
        (now - left_at) / SECOND
    });
    assert_eq!(waits, [10, 20, 40, 80, 80, 10]);
}

#[test]
fn a_long_adoption_wipes_out_earlier_back_offs() {
    for (lasts, delay) in [(SECOND, 4 * DELAY), (LONGEST_BACK_OFF + 1, DELAY)] {
        let mut lifecycle =
            after(&[AUTO, refused(Reason::Nat), refused(Reason::Nat), Event::Adopted]);
        lifecycle.handle(Event::HandedBack(Reason::Splice), NOW + lasts);
        lifecycle.handle(Event::Carried(WARM_UP), 0);
        assert_eq!(lifecycle.due_at(), Some(NOW + lasts + delay));
    }
}

#[test]
fn an_adopted_socket_that_gets_a_local_peer_must_be_handed_back() {
    let mut lifecycle = adopted();
    let action = lifecycle.handle(Event::Named(Err(Reason::Loopback)), NOW);
    assert_eq!(action, Some(Action::HandBack(Reason::Loopback)));
    assert_eq!((lifecycle.leaving(), lifecycle.is_adopted()), (Some(Reason::Loopback), true));
}

#[test]
fn the_first_reason_for_disabling_stands_and_a_child_shows_its_socket_as_shared() {
    let twice = after(&[Event::Disabled(Reason::Stdio), Event::Disabled(Reason::Listening)]);
    assert_eq!(twice.reason(), Some(Reason::Stdio));
    assert_eq!(after(&[AUTO, Event::Adopted, Event::Forked]).reason(), Some(Reason::Shared));
    assert_eq!(after(&[AUTO, Event::Forked]).reason(), Some(Reason::Shared));
}

#[test]
fn a_socket_moves_after_three_waits_in_a_row_by_another_thread_and_then_stays() {
    let mut migration = Migration::default();
    for waiter in [1, 1, 0, 1, 2, 2] {
        migration.vote(waiter, 0, NOW);
        assert_eq!(migration.destination(), None);
    }
    assert!(migration.vote(2, 0, NOW));
    assert_eq!(migration.destination(), Some(2));
    assert!(!migration.vote(0, 2, NOW + SECOND - 1));
    assert!(migration.vote(0, 2, NOW + SECOND));
}

#[test]
fn a_connection_that_is_likely_to_be_short_must_first_carry_more_or_grow_old() {
    let always = Event::Named(Ok(Adopt::Always));
    let due_after =
        |named, messages| after(&[named, Event::LikelyShort, Event::Carried(messages)]).due_at();

    assert_eq!(due_after(always, BREAK_EVEN - 1), Some(NOW + MATURITY));
    assert_eq!(due_after(always, BREAK_EVEN), Some(0));
    assert_eq!(due_after(AUTO, WARM_UP + BREAK_EVEN - 1), None);
    assert_eq!(due_after(AUTO, WARM_UP + BREAK_EVEN), Some(0));
}

#[test]
fn only_a_connection_whose_adoption_would_not_pay_ends_young() {
    let lives = [(1, NOW), (WARM_UP, NOW), (WARM_UP + BREAK_EVEN, NOW), (WARM_UP, NOW + MATURITY)];
    let verdicts =
        |named| lives.map(|(messages, end)| after(&[named]).ends_young(messages.into(), end));

    assert_eq!(verdicts(AUTO), [false, true, false, false]);
    assert_eq!(verdicts(Event::Named(Ok(Adopt::Always))), [true, true, false, false]);
    assert_eq!(verdicts(Event::Named(Err(Reason::Loopback))), [false; 4]);
}

#[test]
fn messages_that_went_unreported_still_end_a_short_connections_warm_up() {
    let mut life = Lifecycle::new(Timing { warm_up: 32, first_delay: 0 });
    life.note_local_peer();
    life.handle(Event::Named(Ok(Adopt::Auto)), 0);
    assert!(!life.outlasts(2, 8), "an ordinary warm-up is followed call by call");
    life.handle(Event::LikelyShort, 0);

    assert_eq!([2, 223, 224].map(|carried| life.outlasts(carried, 64)), [true, true, false]);
    life.handle(Event::Carried(63), 0);
    assert_eq!(life.due_at(), None);
    life.handle(Event::Carried(1), 0);
    assert!(life.due_at().is_some());
}

#[test]
fn a_connection_is_untried_until_it_has_carried_much_or_lasted_a_while() {
    let mut life = Lifecycle::new(Timing { warm_up: 32, first_delay: 0 });
    life.note_local_peer();
    life.handle(Event::Named(Ok(Adopt::Auto)), 0);

    let untried = [(287, TRIAL - 1), (288, 0), (32, TRIAL)].map(|(n, now)| life.is_untried(n, now));

    assert_eq!(untried, [true, false, false]);
}
