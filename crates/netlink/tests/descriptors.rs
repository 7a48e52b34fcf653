//! Reading the policy when descriptors are short. The limit is the process's, so this runs alone.

use std::fs::File;

use rustix::process::{Resource, Rlimit, setrlimit};
use shunt_netlink::Policy;

#[test]
fn two_free_descriptors_are_enough_and_with_fewer_the_answer_is_a_guess() {
    shunt_netns::isolate();
    setrlimit(Resource::Nofile, Rlimit { current: Some(64), maximum: Some(64) }).unwrap();
    let mut held: Vec<_> = (0..64).map_while(|_| File::open("/dev/null").ok()).collect();

    let with_none = Policy::read_or_guess();
    held.pop();
    let with_one = Policy::read_or_guess();
    held.pop();
    let with_two = Policy::read_or_guess();

    drop(held);
    let everything =
        Policy { filters_input: true, filters_output: true, translates: true, ipsec: true };
    assert_eq!(with_none, (everything, true));
    assert_eq!(with_one, (everything, true));
    assert_eq!(with_two, (Policy::default(), false));
}
