//! The record of a socket that has crossed a `fork`.

#![allow(unused, unreachable_pub, reason = "only parts of the included files are needed")]

extern crate shunt_loom as std;

#[path = "../../../crates/sockets/src/share/record.rs"]
mod record;
#[path = "../../../crates/sockets/src/share/terms.rs"]
mod terms;

use std::model;
use std::sync::atomic::Ordering::Relaxed;

use record::{Family, Share};

#[derive(Clone, Copy)]
struct Heirs {
    since: u64,
    can_wait: bool,
}

/// The count of busy relatives has no part in these races.
mod crowd {
    pub(crate) struct Roll;
}

fn family() -> &'static Family {
    Box::leak(Box::new(Family::new().unwrap()))
}

/// One holder adopts while another does `intrude` and then goes on unless it finds an owner.
fn race(family: &'static Family, intrude: fn(&mut Share)) {
    let mut ours = family.record().unwrap();
    let (mut theirs, requests) = (ours.clone(), family.requests().load(Relaxed));
    model::watch_all_atomics();
    let other = model::spawn(move || {
        intrude(&mut theirs);
        !theirs.is_owned()
    });

    ours.join();
    let adopted = ours.own(1);

    let goes_on = other.join().unwrap();
    assert!(!(adopted && goes_on), "a frozen socket is in use");
    assert!(!adopted || family.requests().load(Relaxed) != requests, "nobody asks for it back");
    assert_eq!(ours.is_owned(), adopted);
    model::stop_watching();
}

#[test]
fn an_adopter_and_a_new_user_never_miss_each_other() {
    model::check(1, family, |family| race(**family, Share::join));
}

#[test]
fn an_adopter_and_a_lender_never_miss_each_other() {
    model::check(0, family, |family| {
        race(**family, |share| share.bequeath(Heirs { since: 1, can_wait: false }))
    });
}
