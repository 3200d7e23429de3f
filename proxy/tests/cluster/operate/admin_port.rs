//! The port for probes.

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::support::*;

#[tokio::test]
async fn silent_connections_give_way_to_a_probe() {
    let proxy = cluster().await.proxy("{}").await;
    let address = proxy.server.admin_endpoint().address;
    // Again, if the machine was so slow that they all timed out.
    eventually("a probe not to wait for their time-out", async || {
        let mut silent = Vec::new();
        for _ in 0..100 {
            silent.push(TcpStream::connect(address).await?);
        }
        let probe = proxy.server.admin_endpoint().client(&Credential::Anonymous);
        assert_eq!(probe.send("/livez").await?.status, 200);
        assert_eq!(silent[0].read(&mut [0]).await?, 0, "the oldest is closed");

        let (spared, mut reply) = (&mut silent[50], [0; 12]);
        spared.write_all(b"GET /livez HTTP/1.1\r\n\r\n").await?;
        spared.read_exact(&mut reply).await?;
        same(&reply, b"HTTP/1.1 200")
    })
    .await;
}
