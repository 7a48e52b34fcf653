use shunt_rdma::{
    Action, Adapter, Api, Buffer, Connection, PeerAccess, ReceiveSlots, Received, Remote, Request,
    Result,
};

use crate::card::{OPEN, PATIENCE, control, open, with_card};

const SLOT: usize = 128;

/// A connection to itself, whose receive slots are the first four slots of `buffer`.
fn looped<'a>(adapter: &'a Adapter, buffer: &'a Buffer) -> Result<Connection<'a>> {
    let mut connection =
        Connection::new(adapter, 8, ReceiveSlots { buffer, slots: 4, slot_len: SLOT })?;
    connection.connect(&connection.endpoint(), None)?;
    Ok(connection)
}

#[test]
fn each_failed_request_is_named_alike_by_both_apis() {
    with_card(|| {
        for adapter in [Api::Verbs, Api::Devx].map(open) {
            let buffer = adapter.buffer(4 * SLOT, OPEN).unwrap();
            let private = adapter.buffer(SLOT, PeerAccess::default()).unwrap();
            let good = buffer.remote();
            for (action, len, name) in [
                (Action::Write(Remote { key: !good.key, ..good }, None), 8, "remote access error"),
                (Action::Read(good.at(4 * SLOT - 7)), 8, "remote access error"),
                (Action::Write(private.remote(), Some(1)), 8, "remote access error"),
                (Action::Read(private.remote()), 8, "remote access error"),
                (Action::Send(None), SLOT + 1, "remote invalid request error"),
            ] {
                let [mut near, mut far] = [(); 2].map(|()| {
                    let incoming = ReceiveSlots { buffer: &buffer, slots: 4, slot_len: SLOT };
                    Connection::new(&adapter, 1, incoming).unwrap()
                });
                near.connect(&far.endpoint(), None).unwrap();
                far.connect(&near.endpoint(), None).unwrap();
                near.post(&[Request { action, local: buffer.span(0, len).unwrap() }]).unwrap();
                let error = near.flush(PATIENCE, || Ok(())).unwrap_err().to_string();
                assert!(error.contains(name), "{action:?}: {error}");
            }
        }
    });
}

#[test]
fn a_sender_waits_for_a_receiver_that_is_not_ready_and_a_full_queue_refuses() {
    with_card(|| {
        for adapter in [Api::Verbs, Api::Devx].map(open) {
            let buffer = adapter.buffer(4 * SLOT, OPEN).unwrap();
            let mut connection = looped(&adapter, &buffer).unwrap();
            let send = |number| {
                let local = buffer.span(0, number as usize).unwrap();
                Request { action: Action::Send(Some(number)), local }
            };
            connection.post(&Vec::from_iter((0..8).map(send))).unwrap();
            let error = connection.post(&[send(9)]).unwrap_err();
            assert_eq!(error.to_string(), "the send queue is full");
            for number in 0..8 {
                let expected = Received { slot: number % 4, len: number, immediate: Some(number) };
                assert_eq!(connection.receive(PATIENCE, || Ok(())), Ok(expected));
                if number == 3 {
                    connection.refill().unwrap();
                }
            }
            connection.flush(PATIENCE, || Ok(())).unwrap();
        }
    });
}

/// `with_card` looks for the leaks.
#[test]
fn each_set_up_call_may_fail() {
    with_card(|| {
        for api in [Api::Verbs, Api::Devx] {
            let adapter = open(api);
            let buffer = adapter.buffer(4 * SLOT, OPEN).unwrap();
            let fails = |call: &u32| {
                // `control` itself makes a call.
                control(&adapter, &format!("fail_call={}", call + 1));
                looped(&adapter, &buffer).is_err()
            };
            assert!((1..20).filter(fails).count() >= 6, "{api:?}");
        }
    });
}
