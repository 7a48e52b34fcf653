//! TCP and UDP over IPoIB, from the socket down through rdma-core to the model and its fabric.
//!
//! No kernel makes an IPoIB interface without a card, so only the fake one can show this. Unlike
//! the other stories, these need `CAP_NET_RAW` and wait for the card's thread.

use std::path::{Path, PathBuf};
use std::process::Command;

use shunt_backend::{Backend, IpoibPeer};
use shunt_device::{Delivery, Doorbell, FlowKey, Frame};
use shunt_netlink::{Link, Mac};
use shunt_netns::eventually;

use super::*;

const FIRST_LID: u16 = 17;
const FAR_INTERFACE: &str = "ib1";

/// Runs the calling test again, in a process that has two InfiniBand cards, and there calls `test`.
fn with_cards(test: impl FnOnce()) {
    let Some(directory) = std::env::var_os("SHUNT_TEST_CARD_DIR").map(PathBuf::from) else {
        let program = std::env::current_exe().unwrap();
        let output =
            Command::new(Path::new(env!("CARGO_MANIFEST_DIR")).join("../../scripts/with-model"))
                .args(["--interface", INTERFACE, "--interface", FAR_INTERFACE])
                .args(["--infiniband", &FIRST_LID.to_string(), "--library"])
                .args([&program.with_file_name("libshunt_stand_in.so"), Path::new("--"), &program])
                .args(["--exact", std::thread::current().name().unwrap()])
                .output()
                .unwrap();
        let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        return assert!(output.status.success() && text.contains("1 passed"), "{text}");
    };
    for (card, name) in [(0, INTERFACE), (1, FAR_INTERFACE)] {
        let interface =
            directory.join(format!("sys/class/infiniband/mlx5_{card}/device/net/{name}"));
        std::fs::write(interface.join("ifindex"), (card + 1).to_string()).unwrap();
        let address = format!("00:00:00:{:02x}:fe:80", port(card).queue_pair);
        std::fs::write(interface.join("address"), address).unwrap();
    }
    test();
}

fn port(card: u16) -> IpoibPeer {
    let queue_pair = 0x48 + u32::from(card);
    IpoibPeer { queue_pair, queue_key: 0xb1b, lid: FIRST_LID + card, service_level: 0 }
}

/// The peer's card, which carries the frames that a story makes up.
struct Far {
    device: Backend,
    near: Mac,
    protocol: Protocol,
}

impl Far {
    /// Puts `story` on IPoIB, and takes what it sends to `port_number`.
    fn join(story: &Story, protocol: Protocol, port_number: u16) -> Self {
        story.fake.world().ipoib = Some(port(1));
        let link = Link { index: 2, name: FAR_INTERFACE.into(), ..story.fake.the_link() };
        let mut device = Backend::on_card(&link, &[], &Settings::default()).unwrap();
        let flow = FlowKey::new(protocol, (FAR, port_number).into(), None);
        device.steer(&flow, Delivery::Exclusive, 1).unwrap();
        Self { near: device.add_ipoib_peer(&port(0)).unwrap(), device, protocol }
    }

    fn headers_len(&self) -> usize {
        if self.protocol == Protocol::Tcp { TCP_PAYLOAD_AT } else { 42 }
    }

    /// Sends the story's arriving frames. IPoIB does not pad them.
    fn send(&mut self, story: &Story) {
        for (mut frame, _) in story.fake.world().arriving.drain(..) {
            frame.truncate(14 + usize::from(u16::from_be_bytes([frame[16], frame[17]])));
            frame[..6].copy_from_slice(&self.near);
            let (headers, payload) = frame.split_at(self.headers_len());
            let (payload, protocol) = (payload.into(), self.protocol);
            let frame = Frame::new(headers, payload, protocol);
            self.device.send(&frame, Doorbell::Now).unwrap();
        }
    }

    /// The next payload that is not empty.
    fn receive(&mut self) -> Vec<u8> {
        let start = self.headers_len();
        let frame = eventually(|| self.device.receive().filter(|it| it.bytes.len() > start)).bytes;
        assert!(shunt_device::checksum::verify(&frame[14..]));
        frame[start..].to_vec()
    }
}

/// Does `attempt`, and the service thread's work, until it succeeds.
#[track_caller]
fn until<T>(story: &mut Story, mut attempt: impl FnMut(&mut Story) -> Option<T>) -> T {
    eventually(|| {
        story.serve();
        story.pass(MILLISECOND);
        attempt(story)
    })
}

#[test]
fn a_connection_is_adopted_carries_both_ways_and_is_handed_back() {
    with_cards(|| {
        let mut story = Story::tcp(Adopt::Always);
        let peer_port = crate::request::local_of(story.peer.as_fd()).unwrap().port();
        let mut far = Far::join(&story, Protocol::Tcp, peer_port);
        until(&mut story, |story| match story.adopt() {
            Adoption::MakeRule(rule) => {
                story.stack.rule_changes(rule).run(story.host);
                let adoption = story.adopt();
                story.stack.withdraw(rule);
                (adoption == Adoption::Adopted).then_some(())
            }
            adoption => (adoption == Adoption::Adopted).then_some(()),
        });

        let long: Vec<_> = (0..4000_u32).map(|index| (index % 251) as u8).collect();
        assert_eq!(story.send(b"ping"), Progress::Done(Ok(4)));
        assert_eq!(far.receive(), b"ping");
        assert_eq!(story.send(&long), Progress::Done(Ok(4000)));
        assert_eq!([(); 3].map(|()| far.receive()).concat(), long);

        for reply in ["pong", "a reply that is longer than Ethernet's shortest frame"] {
            story.segment_arrives(ACK, 4004, reply);
            far.send(&story);
            assert_eq!(eventually(|| story.receive()?.ok()), reply);
        }
        story.socket().hand_back(Reason::SocketOption);
        assert_eq!(story.fake.world().rebuilt, Some((vec![], vec![])));
    });
}

#[test]
fn datagrams_pass_both_ways() {
    with_cards(|| {
        let mut story = Story::udp();
        let mut far = Far::join(&story, Protocol::Udp, 7);
        assert_eq!(story.adopt(), Adoption::Adopted);
        story.datagram_reaches_kernel("first");
        assert_eq!(story.receive_all(), ["first"]);
        until(&mut story, |story| story.reason().is_none().then_some(()));
        for payload in ["short", "a datagram that is longer than Ethernet's shortest frame"] {
            story.datagram_reaches_ring(payload);
            far.send(&story);
            assert_eq!(until(&mut story, |story| story.receive()?.ok()), payload);
        }

        let name = crate::request::Name {
            ip: FAR.into(),
            scope: 0,
            port: 7,
            family: libc::AF_INET as u16,
        };
        let (to, to_len) = name.to_c();
        for payload in [&b"inline"[..], &[9; 1400]] {
            // The kernel sends until the subnet has given the path.
            until(&mut story, |story| {
                // SAFETY: the payload and the address outlive the request.
                let mut request = unsafe {
                    SendRequest::new(payload.as_ptr().cast(), payload.len(), 0)
                        .with_destination(to.as_ptr().cast(), to_len as u32)
                };
                let is_sent = story.attempt(&mut request) == Progress::Done(Ok(payload.len()));
                story.warm_up((!is_sent).into());
                is_sent.then_some(())
            });
            assert_eq!(far.receive(), payload);
        }
    });
}
