//! `shunt stats --listen`: a small HTTP server for Prometheus to scrape.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::time::Duration;

use anyhow::{Context, Result};

use super::prometheus::report;
use super::source::Selection;

pub(super) fn listen_address(text: &str) -> Result<SocketAddr, &'static str> {
    let port = text.strip_prefix("localhost:").or(text.strip_prefix(':')).unwrap_or(text).parse();
    let on_loopback = port.map(|port: u16| (Ipv4Addr::LOCALHOST, port).into());
    on_loopback.or(text.parse()).map_err(|_| "expected a port, or an address such as 0.0.0.0:9723")
}

pub(super) fn serve(address: SocketAddr, selection: &Selection, each_socket: bool) -> Result<()> {
    /// So that a silent client does not hold up a scrape.
    const WORKERS: usize = 4;
    let listener =
        TcpListener::bind(address).with_context(|| format!("cannot listen on {address}"))?;
    eprintln!("shunt: serving http://{}/metrics", listener.local_addr()?);
    let metrics = || selection.since_start().map(|snapshots| report(&snapshots, each_socket));
    std::thread::scope(|scope| {
        for _ in 0..WORKERS {
            // A client that misbehaves loses only its own answer.
            scope.spawn(|| listener.incoming().flatten().for_each(|it| _ = answer(&it, metrics)));
        }
    });
    Ok(())
}

fn answer(mut client: &TcpStream, metrics: impl Fn() -> Result<String>) -> io::Result<()> {
    const TIMEOUT: Duration = Duration::from_secs(5);
    const LONGEST_REQUEST: u64 = 16 << 10;
    client.set_read_timeout(Some(TIMEOUT))?;
    client.set_write_timeout(Some(TIMEOUT))?;
    let mut lines = BufReader::new(client.take(LONGEST_REQUEST)).lines();
    let request = lines.next().transpose()?.unwrap_or_default();
    // Closing with headers unread would reset the connection.
    while lines.next().transpose()?.is_some_and(|header| !header.is_empty()) {}
    let (status, body) = match request.split([' ', '?']).collect::<Vec<_>>()[..] {
        ["GET", "/metrics" | "/", ..] => match metrics() {
            Ok(report) => ("200 OK", report),
            Err(error) => ("503 Service Unavailable", format!("{error:#}\n")),
        },
        _ => ("404 Not Found", "Try GET /metrics\n".into()),
    };
    let head = format!(
        "HTTP/1.1 {status}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n\
         Content-Length: {}\r\nConnection: close\r\n\r\n",
        body.len()
    );
    client.write_all((head + &body).as_bytes())
}
