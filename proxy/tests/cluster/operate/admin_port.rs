//! The port for probes.

use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;

use crate::support::*;

#[tokio::test]
async fn silent_connections_give_way_to_a_probe() {
    let proxy = cluster().await.proxy("{}").await;
    let address = proxy.server.admin_endpoint().address;
    // If each held its place until it timed out, the probe would wait for longer than a test does.
    let mut silent = Vec::new();
    for _ in 0..500 {
        silent.push(TcpStream::connect(address).await.unwrap());
    }
    assert_eq!(proxy.admin_port().send("/livez").await.status, 200);
    let closed = in_time("the oldest to be closed", silent[0].read(&mut [0])).await;
    assert_eq!(closed.unwrap(), 0);
}
