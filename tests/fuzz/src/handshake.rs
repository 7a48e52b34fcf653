//! The listener's side of `shunt rdma ping`'s handshake, up to the values that it gives the card.

use std::io::{Read, Write};
use std::net::{Ipv6Addr, Shutdown};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use shunt_rdma::ping::{Channel, Kind, Plan};
use shunt_rdma::{Endpoint, Error, Fabric, Mtu, Remote, Result};

use crate::input::Input;

const FRAME_LEN: usize = 256;
const INBOX: Remote = Remote { address: 0x1000, key: 7 };

/// Whatever the client sends, the listener pins a bounded amount, connects only to a queue pair
/// that can exist, prints nothing that steers a terminal, and never waits for a client that left.
pub fn handshake(bytes: &[u8]) -> bool {
    let input = &mut Input::new(bytes);
    let fabric = input.pick(&[Fabric::InfiniBand, Fabric::RoceV1, Fabric::RoceV2]);
    let local = Endpoint {
        fabric,
        lid: 1,
        gid: Ipv6Addr::LOCALHOST,
        needs_gid: fabric != Fabric::InfiniBand,
        mtu: Mtu::from_bytes(1024).unwrap(),
        reads: 16,
        queue: 5,
        psn: 6,
    };
    let script = script(input, fabric);
    let (mut client, socket) = UnixStream::pair().unwrap();
    client.write_all(&script).unwrap();
    client.shutdown(Shutdown::Write).unwrap();

    match listen(&Channel::new(socket.into(), Duration::ZERO), &local, &script) {
        Ok(()) => true,
        Err(Error::Peer(why)) => {
            assert!(!why.contains(steers_a_terminal), "{why:?}");
            false
        }
        Err(error) => panic!("only the peer is to blame: {error}"),
    }
}

fn listen(channel: &Channel, local: &Endpoint, script: &[u8]) -> Result<()> {
    let plan = channel.receive_plan()?;
    assert!(plan.size > 0 && plan.count > 0 && (1..=1024).contains(&plan.batch));
    assert!(u64::from(plan.size) * u64::from(plan.batch) <= 16 << 20);
    assert_eq!(encoded(&plan)[9..21], script[9..21]);

    let (peer, _) = channel.swap_offers(local, INBOX)?;
    let ours = local.peering(1, 0, &peer)?;
    assert!(ours.remote_queue < 1 << 24 && ours.receive_psn < 1 << 24 && ours.mtu <= local.mtu);
    assert!(ours.reads.is_power_of_two() && ours.reads <= local.reads.min(peer.reads));
    let theirs = peer.peering(1, 0, local).unwrap();
    assert_eq!(
        (ours.mtu, ours.reads, ours.receive_psn, ours.path.global.is_some()),
        (theirs.mtu, theirs.reads, theirs.send_psn, theirs.path.global.is_some())
    );

    channel.wait_for(Kind::Ready)?;
    channel.check_peer()?;
    channel.wait_for(Kind::Done)
}

fn encoded(plan: &Plan) -> [u8; FRAME_LEN] {
    let ((near, mut far), mut frame) = (UnixStream::pair().unwrap(), [0; FRAME_LEN]);
    Channel::new(near.into(), Duration::ZERO).send_plan(plan).unwrap();
    far.read_exact(&mut frame).unwrap();
    frame
}

/// All that a client says.
fn script(input: &mut Input, fabric: Fabric) -> Vec<u8> {
    let mut plan = vec![input.mostly(&[1, 31])];
    for usual in [[64, 1 << 20], [1, u32::MAX], [1, 16]] {
        plan.extend(input.mostly(&usual).to_be_bytes());
    }
    let mut offer = vec![input.mostly(&[fabric as u8]), input.below(2) as u8, input.any(), 0, 2];
    offer.extend(input.pick(&[2, 2, 2, 0xffff_0a00_0001_u128]).to_be_bytes());
    for usual in [[256, 4096], [9, 0xff_ffff], [0, 0xff_ffff]] {
        offer.extend(input.mostly::<u32>(&usual).to_be_bytes());
    }
    let frames: [(Kind, &[u8]); 5] = [
        (Kind::Plan, &plan),
        (Kind::Offer, &offer),
        (Kind::Ready, &[]),
        (Kind::Busy, &[]),
        (Kind::Done, &[]),
    ];
    let mut script = Vec::new();
    for usual in frames {
        let (kind, body) = if input.one_in(16) { (Kind::Failed, input.bytes(64)) } else { usual };
        let mut frame = [b"ShuntR1", &[kind as u8][..], body].concat();
        frame.resize(FRAME_LEN, 0);
        script.extend(frame);
    }
    input.damage(&mut script);
    script
}

/// Control characters, and those that reverse the text after them.
fn steers_a_terminal(character: char) -> bool {
    character.is_control() || matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}
