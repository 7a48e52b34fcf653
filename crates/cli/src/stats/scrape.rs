//! `shunt stats --listen`: the HTTP server that Prometheus scrapes.
//!
//! One thread serves every client without blocking on any, so slow clients do not delay a scrape.
//! The constants below bound the descriptors and the memory that such clients can hold.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use http_body_util::Full;
use hyper::body::{Bytes, Incoming};
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use parking_lot::Mutex;
use prometheus_client::encoding::prometheus_text;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinHandle;

use super::prometheus;
use super::source::{Selection, Since};

/// One more client than this displaces the oldest, so that a new scrape always gets in.
const MAX_CLIENTS: usize = 128;
const MAX_REQUEST_LEN: usize = 16 << 10;
/// How long a client may take to send its request.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a client may stay connected in all.
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(30);
/// A report that one client is still downloading is given to others too, until it is this old.
/// Otherwise each client that never reads would cost a report's time and memory.
const MAX_SHARED_AGE: Duration = Duration::from_secs(1);
/// The pause after `accept` fails, which it may keep doing while descriptors are short.
const ACCEPT_BACK_OFF: Duration = Duration::from_millis(50);

pub(super) fn listen_address(text: &str) -> Result<SocketAddr, &'static str> {
    let port = text.strip_prefix("localhost:").or(text.strip_prefix(':')).unwrap_or(text).parse();
    let on_loopback = port.map(|port: u16| (Ipv4Addr::LOCALHOST, port).into());
    on_loopback.or(text.parse()).map_err(|_| "expected a port, or an address such as 0.0.0.0:9723")
}

pub(super) fn serve(address: SocketAddr, selection: Selection, each_socket: bool) -> Result<()> {
    let exporter = Arc::new(Exporter { selection, each_socket, latest: Mutex::new(None) });
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let listener = TcpListener::bind(address)
            .await
            .with_context(|| format!("cannot listen on {address}"))?;
        // With the default backlog, a burst of clients would make a scrape wait to resend its SYN.
        rustix::net::listen(&listener, libc::SOMAXCONN)?;
        eprintln!("shunt: serving http://{}/metrics", listener.local_addr()?);
        let mut clients = VecDeque::<JoinHandle<()>>::new();
        loop {
            let Ok((stream, _)) = listener.accept().await else {
                tokio::time::sleep(ACCEPT_BACK_OFF).await;
                continue;
            };
            clients.retain(|client| !client.is_finished());
            if clients.len() == MAX_CLIENTS
                && let Some(oldest) = clients.pop_front()
            {
                oldest.abort();
            }
            clients.push_back(tokio::spawn(Arc::clone(&exporter).serve_client(stream)));
            // Let the new client run before a burst of later ones can displace it.
            tokio::task::yield_now().await;
        }
    })
}

/// Answers HTTP requests with the selected processes' metrics.
struct Exporter {
    selection: Selection,
    each_socket: bool,
    /// The latest report, and when it was finished.
    latest: Mutex<Option<(Bytes, Instant)>>,
}

impl Exporter {
    async fn serve_client(self: Arc<Self>, stream: TcpStream) {
        let service = service_fn(|it| std::future::ready(Ok::<_, Infallible>(self.respond(&it))));
        let connection = http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(REQUEST_TIMEOUT)
            .max_buf_size(MAX_REQUEST_LEN)
            .keep_alive(false)
            .half_close(true)
            .title_case_headers(true)
            .serve_connection(TokioIo::new(stream), service);
        // A client that misbehaves loses only its own answer.
        let _ = tokio::time::timeout(CONNECTION_TIMEOUT, connection).await;
    }

    fn respond(&self, request: &Request<Incoming>) -> Response<Full<Bytes>> {
        let (status, body) = match (request.method(), request.uri().path()) {
            (&Method::GET, "/metrics" | "/") => match self.report() {
                Ok(report) => (StatusCode::OK, report),
                Err(error) => (StatusCode::SERVICE_UNAVAILABLE, format!("{error:#}\n").into()),
            },
            _ => (StatusCode::NOT_FOUND, "Try GET /metrics\n".into()),
        };
        let mut response = Response::new(Full::new(body));
        *response.status_mut() = status;
        let content_type = HeaderValue::from_static(prometheus_text::CONTENT_TYPE);
        response.headers_mut().insert(CONTENT_TYPE, content_type);
        response
    }

    fn report(&self) -> Result<Bytes> {
        let mut latest = self.latest.lock();
        let is_shared = |(report, made): &(Bytes, Instant)| {
            !report.is_unique() && !report.is_empty() && made.elapsed() < MAX_SHARED_AGE
        };
        let (report, made) = match latest.take().filter(is_shared) {
            Some(shared) => shared,
            None => {
                let report =
                    prometheus::report(self.selection.listings(Since::Start)?, self.each_socket)?;
                (report.into(), Instant::now())
            }
        };
        Ok(latest.insert((report, made)).0.clone())
    }
}
