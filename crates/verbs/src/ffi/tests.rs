use std::io::Write;
use std::mem::offset_of;
use std::process::{Command, Stdio};

use super::*;

/// How far before the `ibv_context` each of the tail's fields lies.
macro_rules! tail_distances {
    ($($field:ident),*) => {
        [$((
            stringify!($field),
            size_of::<verbs_context_tail>() - offset_of!(verbs_context_tail, $field),
        )),*]
    };
}

#[test]
fn layouts_and_constants_are_those_of_the_installed_headers() {
    let tail = tail_distances!(
        modify_qp_rate_limit,
        query_device_ex,
        ibv_destroy_flow,
        ibv_create_flow,
        create_qp_ex,
        sz
    );
    let tail = tail.map(|(field, distance)| {
        let offset = |field| format!("offsetof(struct verbs_context, {field})");
        (format!("{} - {}", offset("context"), offset(field)), distance as u64)
    });
    // `ibv_query_port` fills a struct whose size it is not told.
    let room = (format!("sizeof(struct ibv_port_attr) <= {}", size_of::<ibv_port_attr>()), 1);
    let modules = [device::claims(), queue::claims(), flow::claims(), mlx5dv::claims()];
    let mut source = "#include <stddef.h>\n#include <infiniband/mlx5dv.h>\n".to_owned();
    for (expression, value) in modules.into_iter().flatten().chain(tail).chain([room]) {
        source += &format!("_Static_assert(({expression}) == {value}, \"{expression}\");\n");
    }

    let mut compiler = Command::new("cc")
        .args(["-fsyntax-only", "-x", "c", "-"])
        .stdin(Stdio::piped())
        .spawn()
        .expect("this test needs a C compiler");
    compiler.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
    assert!(compiler.wait().unwrap().success(), "a layout differs, or libibverbs-dev is missing");
}
