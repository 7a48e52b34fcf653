//! Connections that end during an adoption.

use std::io::{ErrorKind, Read};
use std::net::TcpStream;
use std::time::Duration;

use shunt_device::Commands;
use shunt_handover::{Outlook, collect_late_segment};
use shunt_netns::wait_until;

use crate::adopter::{Adopter, flow};
use crate::hand_back::let_late_segments_in;
use crate::network::{Family, Network, tcp_info};
use crate::traffic::{expect, pattern, send};

const CLOSE: u8 = 7;
const CLOSE_WAIT: u8 = 8;

pub(crate) fn next_read(mut socket: &TcpStream) -> Result<usize, ErrorKind> {
    socket.read(&mut [0]).map_err(|error| error.kind())
}

fn abort(socket: TcpStream) {
    rustix::net::sockopt::set_socket_linger(socket, Some(Duration::ZERO)).unwrap();
}

#[test]
fn a_fin_follows_the_unread_bytes() {
    let (network, mut adopter) = (Network::new(), Adopter::new());
    for family in Family::ALL {
        let (near, far) = network.accepted(family);
        let mut adoption = adopter.adopt(&near);
        send(&far, 0..2000);
        far.shutdown(std::net::Shutdown::Write).unwrap();
        adopter.turn_until(&mut adoption, |adoption| adoption.ending.is_some());
        adopter.hand_back(adoption);

        assert_eq!(tcp_info(&near).tcpi_state, CLOSE_WAIT);
        expect(&near, 0..2000);
        assert_eq!(next_read(&near), Ok(0));
        send(&near, 0..100);
        expect(&far, 0..100);
    }
}

#[test]
fn a_reset_is_not_swallowed_by_the_unsent_bytes() {
    let (network, mut adopter) = (Network::new(), Adopter::new());
    for family in Family::ALL {
        let (near, far) = network.connected(family);
        let mut adoption = adopter.adopt(&near);
        send(&far, 0..300);
        abort(far);
        adopter.turn_until(&mut adoption, |adoption| adoption.ending.is_some());
        adoption.write(&pattern(0..5000));
        adopter.hand_back(adoption);

        assert_eq!(tcp_info(&near).tcpi_state, CLOSE);
        expect(&near, 0..300);
        assert_eq!(next_read(&near), Err(ErrorKind::ConnectionReset));
    }
}

#[test]
fn a_straggling_reset_is_replayed() {
    let (network, mut adopter) = (Network::new(), Adopter::new());
    let (near, far) = network.accepted(Family::V4);
    let mut adoption = adopter.adopt(&near);
    let_late_segments_in(&mut adopter, &adoption, || {
        send(&far, 0..300);
        abort(far);
        wait_until("the reset arrives", || tcp_info(&near).tcpi_state == CLOSE);
    });
    assert!(collect_late_segment(adoption.fd, &mut adoption.stream).unwrap().ended);
    adopter.hand_back(adoption);
    expect(&near, 0..300);
    assert_eq!(next_read(&near), Err(ErrorKind::ConnectionReset));
}

#[test]
fn a_timed_out_connection_gives_its_unread_bytes_and_then_etimedout() {
    let (network, mut adopter) = (Network::new(), Adopter::new());
    for (family, queued, peer_window) in
        [(Family::V4, 0, 9000), (Family::V6, 3000, 9000), (Family::V4, 3000, 0)]
    {
        let (near, far) = network.accepted(family);
        let mut adoption = adopter.adopt(&near);
        send(&far, 0..300);
        adopter.turn_until(&mut adoption, |adoption| adoption.engine.readable() == 300);
        adoption.write(&pattern(0..queued));
        adoption.stream.publish_acknowledged(adoption.engine.snd_una(), peer_window);
        adopter.handover.restore_for(adoption.fd, &mut adoption.stream, Outlook::TimesOut).unwrap();
        adopter.finish(adoption);

        expect(&near, 0..300);
        assert_eq!(next_read(&near), Err(ErrorKind::TimedOut));
    }
}

#[test]
fn the_last_resort_resets_both_ends() {
    let (network, mut adopter) = (Network::new(), Adopter::new());
    let (near, far) = network.accepted(Family::V6);
    let mut adoption = adopter.adopt(&near);
    adoption.write(&pattern(0..5000));
    adopter.turn_until(&mut adoption, |adoption| adoption.stream.progress().queued() == 0);
    adopter.device.unsteer(&flow(&adoption.socket_info)).unwrap();
    adopter.handover.reset(adoption.fd, &adoption.stream);

    expect(&far, 0..5000);
    assert_eq!(next_read(&far), Err(ErrorKind::ConnectionReset));
    assert_eq!(next_read(&near), Err(ErrorKind::ConnectionReset));
    assert_eq!(next_read(&near), Ok(0));
}
