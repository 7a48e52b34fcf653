//! Unreliable datagrams and IPoIB.

use shunt_model::QpKind;

use crate::driver::{Driver, Scratch, ethernet, inline};
use crate::frames::{finished, udp_to, unfinished};
use crate::reliable::host;

const Q_KEY: u32 = 0xb1b;

fn vector(q_key: u32, qp: u32, lid: u32, gid: [u8; 16]) -> Vec<u8> {
    let words = [q_key, 0, 1 << 31 | qp, 3 << 24 | lid, 0, 0, 0, 0];
    [words.map(u32::to_be_bytes).as_flattened(), &gid].concat()
}

#[test]
fn a_datagram_needs_the_right_lid_qp_and_key_or_a_joined_group() {
    let fabric = Scratch::new("datagram");
    let [mut near, mut far] = [1, 2].map(|number| host(&fabric, number, false, QpKind::Datagram));
    let (qp, group) = (far.qp.number, [0xff; 16]);
    far.card.connection(qp).unwrap().q_key = Q_KEY;
    far.post_receives(1);
    let mut send = |far: &mut Driver, vector: Vec<u8>| {
        near.post(&near.wqe(0x0a, &[&vector, &inline(b"hello")]));
        far.next_frame().map(|(cqe, bytes)| (cqe.word(24), cqe.word(20), bytes[40..].to_vec()))
    };
    let multicast = vector(Q_KEY, 0xff_ffff, 0xc000, group);
    for wrong in [
        vector(1, qp, 2, [0; 16]),
        vector(Q_KEY, qp + 1, 2, [0; 16]),
        vector(Q_KEY, qp, 3, [0; 16]),
        multicast.clone(),
    ] {
        assert_eq!(send(&mut far, wrong), None);
    }
    assert_eq!(send(&mut far, vector(Q_KEY, qp, 2, [0; 16])), Some((0x106, 1, b"hello".to_vec())));
    far.card.set_membership(qp, group, true).unwrap();
    assert_eq!(send(&mut far, multicast), Some((1 << 28 | 0x106, 1, b"hello".to_vec())));
}

#[test]
fn ipoib_fills_checksums_and_receives_through_rules() {
    let fabric = Scratch::new("ipoib");
    let [mut near, mut far] = [1, 2].map(|number| {
        host(&fabric, number, false, QpKind::Ipoib { source_qp: 0x40 + u32::from(number) })
    });
    far.post_receives(1);
    near.card.capture();
    let (header, flow) = ([8, 0, 0, 0], udp_to(2, 7));
    let mut send = |header: &[u8]| {
        let data = inline(&unfinished(&flow, b"hi")[14..]);
        near.post(&near.wqe(
            0x0a,
            &[&vector(Q_KEY, 0x42, 2, [0; 16]), &[0; 16], &ethernet(0xc0, 0, header), &data],
        ));
        near.summaries()[0].2
    };
    assert_eq!((send(&header), far.next_frame()), (0, None));
    far.steer(&flow, 5);
    send(&header);
    let (cqe, bytes) = far.next_frame().unwrap();
    let packet = [&header, &finished(&flow, b"hi")[14..]].concat();
    assert_eq!((cqe.word(24), cqe.word(56), cqe.0[28], &bytes[40..]), (0x41, 5, 7, &packet[..]));
    assert_eq!(send(&[]), 0x02);
    assert_eq!(
        near.card.capture()[0][12..],
        [&[0x88, 0xb5, 0, 0, 0, 0x42, 0, 0, 0xb, 0x1b, 0, 2, 3, 0][..], &packet].concat()
    );
}
