"""nginx, which is both a subject of the tests and a peer for other programs."""

import random

from testbed.lab import PORT, Host, Process

SMALL_PAGE = random.Random(1).randbytes(600)
LARGE_PAGE = random.Random(2).randbytes(300_000)


def start_nginx(
    host: Host,
    *,
    upstream: Host | None = None,
    certificate: str | None = None,
    shunt: bool = False,
    **settings: str,
) -> Process:
    """Serves /small and /large, from files or else from `upstream`, with two workers."""
    lab = host.lab
    lab.write("small", SMALL_PAGE)
    lab.write("large", LARGE_PAGE)
    source = f"root {lab.folder};"
    if upstream:
        source = 'proxy_pass http://origin; proxy_http_version 1.1; proxy_set_header Connection "";'
    tls = f"ssl; ssl_certificate {certificate}; ssl_certificate_key {certificate}"
    spools = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    configuration = f"""
        daemon off;
        worker_processes 2;
        pid nginx-{host.address}.pid;
        error_log stderr;
        events {{}}
        http {{
            access_log off;
            {" ".join(f"{spool}_temp_path spool;" for spool in spools)}
            sendfile on;
            tcp_nopush on;
            keepalive_requests 1000000;
            upstream origin {{
                server {(upstream or host).address}:{PORT};
                keepalive 8;
                keepalive_requests 1000000;
            }}
            server {{
                listen {PORT} {tls if certificate else ""};
                location / {{ {source} }}
            }}
        }}"""
    path = lab.write(f"nginx-{host.address}.conf", configuration)
    return host.serve("nginx", "-p", lab.folder, "-c", path, shunt=shunt, **settings)
