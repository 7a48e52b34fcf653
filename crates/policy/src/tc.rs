//! Traffic control: qdiscs and filters (`linux/pkt_sched.h`, `linux/pkt_cls.h`).

use shunt_netlink::message::{self, Attributes, NLM_F_DUMP, Request};
use shunt_netlink::socket::Socket;
use shunt_sys::Result;

use crate::fields::Fields;
use crate::rules::End::{Destination, Source};
use crate::rules::{Check, Field, Test};
use crate::{Direction, Objection};

const RTM_GETQDISC: u16 = 38;
const RTM_GETTFILTER: u16 = 46;
const TCA_KIND: u16 = 1;
const TCA_OPTIONS: u16 = 2;
const TCA_FQ_FLOW_MAX_RATE: u16 = 7;
const TCA_U32_LINK: u16 = 3;
const TCA_U32_SEL: u16 = 5;
/// `TC_U32_OFFSET`, `TC_U32_VAROFFSET` and `TC_U32_EAT`.
const TC_U32_MOVES_OFFSET: u8 = 0x0e;
const TCA_FLOWER_KEY_IP_PROTO: u16 = 9;

const INGRESS_PARENT: u32 = 0xffff_fff2;
const EGRESS_PARENT: u32 = 0xffff_fff3;
const ETH_P_ALL: u16 = 0x0003;
const VLAN_ETHER_TYPES: [u16; 2] = [0x8100, 0x88a8];

/// The qdiscs that send whatever they are given as fast as the link allows.
const WORK_CONSERVING: &str = "bfifo clsact codel ets fq fq_codel fq_pie hhf ingress mq mqprio \
                               multiq noop noqueue pfifo pfifo_fast pfifo_head_drop pie prio sfq";

/// `struct tcmsg`: the family, the interface, a handle, its parent, and a filter's priority and
/// protocol.
type Header = [u32; 5];

pub(crate) struct Qdisc {
    interface: u32,
    handle: u32,
    kind: String,
    shapes: bool,
}

/// The qdiscs of every interface.
pub(crate) fn qdiscs(routing: &mut Socket) -> Result<Vec<Qdisc>> {
    routing.dump(&mut Request::new(RTM_GETQDISC, NLM_F_DUMP, Header::default()), qdisc)
}

fn qdisc(body: &[u8]) -> Option<Qdisc> {
    let ([_, interface, handle, ..], attributes) = message::split::<Header>(body)?;
    let kind = String::from_utf8_lossy(attributes.text(TCA_KIND)?).into_owned();
    let shapes = match &*kind {
        "fq" => attributes.nested(TCA_OPTIONS).get(TCA_FQ_FLOW_MAX_RATE) != Some(u32::MAX),
        "pfifo" | "bfifo" => attributes.get(TCA_OPTIONS) == Some(0u32),
        _ => !WORK_CONSERVING.split(' ').any(|name| name == kind),
    };
    Some(Qdisc { interface, handle, kind, shapes })
}

/// What tc objects to on one interface. Frames may have a VLAN tag there if it `is_tagged`.
pub(crate) fn checks(
    routing: &mut Socket,
    qdiscs: &[Qdisc],
    (interface, name): (u32, &str),
    is_tagged: bool,
) -> Result<Vec<Check>> {
    let (mut checks, mut parents) = (Vec::new(), Vec::new());
    for Qdisc { handle, kind, shapes, .. } in qdiscs.iter().filter(|q| q.interface == interface) {
        let major = format!("{:x}:", handle >> 16);
        if *shapes {
            checks
                .push(Check::always(Direction::Out, format!("tc qdisc {kind} {major} on {name}")));
        }
        let ingress = (INGRESS_PARENT, Direction::In, "ingress".to_owned());
        match &**kind {
            "ingress" => parents.push(ingress),
            "clsact" => parents.extend([ingress, (EGRESS_PARENT, Direction::Out, "egress".into())]),
            // The kernel's own qdiscs all have the handle 0, by which only the root can be named.
            _ if parents.iter().any(|(parent, ..)| parent == handle) => {}
            _ => parents.push((*handle, Direction::Out, format!("parent {major}"))),
        }
    }
    for (parent, direction, place) in parents {
        let mut request = Request::new(RTM_GETTFILTER, NLM_F_DUMP, [0, interface, 0, parent, 0]);
        checks.extend(routing.dump(&mut request, |body| {
            let (filter, test) = filter(body, is_tagged)?;
            let objection = Objection::varies(format!("tc filter {filter} {place} on {name}"));
            Some(Check { direction, test, objection })
        })?);
    }
    Ok(checks)
}

/// A filter's name, and a test that holds for at least the packets that it matches.
fn filter(body: &[u8], is_tagged: bool) -> Option<(String, Test)> {
    let ([_, _, handle, _, info], attributes) = message::split::<Header>(body)?;
    // A message without a handle only heads the filters of one priority.
    let kind = attributes.text(TCA_KIND).filter(|_| handle != 0)?;
    let keys = match kind {
        b"u32" => u32_keys(attributes.nested(TCA_OPTIONS))?,
        b"flower" => flower_keys(attributes.nested(TCA_OPTIONS)),
        _ => Test::Always(true),
    };
    let test = match u16::from_be(info as u16) {
        ETH_P_ALL => keys,
        protocol if is_tagged && VLAN_ETHER_TYPES.contains(&protocol) => Test::Always(true),
        protocol => Test::all([Test::equals(Field::EtherType, &protocol.to_be_bytes()), keys]),
    };
    Some((format!("{} pref {}", String::from_utf8_lossy(kind), info >> 16), test))
}

/// Reads `struct tc_u32_sel`. `None` for a hash table, and for a node that only leads to others,
/// since those are listed too. But their keys cannot be placed if it moves the offset.
fn u32_keys(options: Attributes<'_>) -> Option<Test> {
    let selector = Fields(options.bytes(TCA_U32_SEL)?);
    if options.bytes(TCA_U32_LINK).is_some() && selector.u8(0)? & TC_U32_MOVES_OFFSET == 0 {
        return None;
    }
    let keys = selector.0.get(16..)?.chunks_exact(16).map(Fields).filter_map(|key| {
        let is_fixed = key.u32(12)? == 0;
        let offset = key.u32(8)?.try_into().ok().filter(|_| is_fixed)?;
        Some(Test::masked(Field::Network { offset, len: 4 }, key.bytes(0, 4)?, key.bytes(4, 4)?))
    });
    Some(Test::all(keys))
}

fn flower_keys(options: Attributes<'_>) -> Test {
    // Each field with the numbers of its key and its mask: IPv4's, IPv6's, TCP's and UDP's.
    const KEYS: [(Field, u16, u16); 8] = [
        (Field::Address(Source), 10, 11),
        (Field::Address(Destination), 12, 13),
        (Field::Address(Source), 14, 15),
        (Field::Address(Destination), 16, 17),
        (Field::Port(Source), 18, 35),
        (Field::Port(Destination), 19, 36),
        (Field::Port(Source), 20, 37),
        (Field::Port(Destination), 21, 38),
    ];
    let masked = KEYS.into_iter().filter_map(|(field, key, mask)| {
        Some(Test::masked(field, options.bytes(mask)?, options.bytes(key)?))
    });
    let protocol = options.bytes(TCA_FLOWER_KEY_IP_PROTO);
    Test::all(masked.chain(protocol.map(|protocol| Test::equals(Field::Protocol, protocol))))
}

/// Not every kernel has `fq` and `flower`, so these tests write the messages themselves.
#[cfg(test)]
mod tests {
    use super::*;

    fn body(kind: &str, options: impl FnOnce(&mut Request) -> &mut Request) -> Vec<u8> {
        let info = 7 << 16 | u32::from(0x0800u16.to_be());
        let mut request = Request::new(0, 0, [0, 10, 1, 0, info]);
        request.put_text(TCA_KIND, kind.as_bytes()).nest(TCA_OPTIONS, options);
        message::messages(request.seal(0)).next().unwrap().1.to_vec()
    }

    #[test]
    fn fq_shapes_only_with_a_maximum_rate() {
        let shapes = |kind, rate: u32| {
            qdisc(&body(kind, |options| options.put(TCA_FQ_FLOW_MAX_RATE, rate))).unwrap().shapes
        };
        assert!(shapes("fq", 1_000_000) && shapes("netem", 0) && shapes("cake", 0));
        assert!(!shapes("fq", u32::MAX) && !shapes("fq_codel", 0));
    }

    #[test]
    fn flower_tests_its_addresses_ports_and_protocol() {
        let flower = body("flower", |keys| {
            keys.put(TCA_FLOWER_KEY_IP_PROTO, 17u8).put(21, [0u8, 53]).put(38, [0xffu8; 2]);
            keys.put(10, [10u8, 1, 0, 0]).put(11, [255u8, 255, 0, 0])
        });
        let keys = Test::all([
            Test::masked(Field::Address(Source), &[255, 255, 0, 0], &[10, 1, 0, 0]),
            Test::equals(Field::Port(Destination), &[0, 53]),
            Test::equals(Field::Protocol, &[17]),
        ]);
        let test = Test::all([Test::equals(Field::EtherType, &[8, 0]), keys]);
        assert_eq!(filter(&flower, false), Some(("flower pref 7".into(), test)));
    }
}
