//! Each kind of `proxy-url`, to a server whose name only the tunnel knows.

use std::net::SocketAddr;

use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio_util::task::AbortOnDropHandle;

use super::*;

const NAME: &str = "apiserver.invalid";

async fn counted(client: &mut TcpStream) -> anyhow::Result<Vec<u8>> {
    let mut bytes = vec![0; client.read_u8().await?.into()];
    client.read_exact(&mut bytes).await?;
    Ok(bytes)
}

/// RFC 1928, with the login of RFC 1929.
async fn socks(mut client: TcpStream, target: SocketAddr) -> anyhow::Result<()> {
    same(client.read_u8().await?, 5)?;
    counted(&mut client).await?;
    client.write_all(&[5, 2]).await?;
    client.read_u8().await?;
    same(
        [counted(&mut client).await?, counted(&mut client).await?].join(&b':'),
        b"me:word",
    )?;
    client.write_all(&[1, 0]).await?;
    same(client.read_u32().await?.to_be_bytes(), [5, 1, 0, 3])?;
    same(counted(&mut client).await?, NAME.as_bytes())?;
    client.read_u16().await?;
    client.write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0]).await?;
    tokio::io::copy_bidirectional(&mut client, &mut TcpStream::connect(target).await?).await?;
    Ok(())
}

async fn connect(
    client: impl AsyncRead + AsyncWrite + Unpin,
    target: SocketAddr,
) -> anyhow::Result<()> {
    let (mut client, mut head) = (BufReader::new(client), String::new());
    while client.read_line(&mut head).await? > 2 {}
    anyhow::ensure!(
        head.starts_with(&format!("CONNECT {NAME}:443"))
            && head.contains(&BASE64_STANDARD.encode("me:word"))
    );
    client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?;
    tokio::io::copy_bidirectional(&mut client, &mut TcpStream::connect(target).await?).await?;
    Ok(())
}

#[tokio::test]
async fn every_scheme_that_kubectl_takes_works() {
    let cluster = cluster().await;
    let target = cluster.plane.apiserver().endpoint().address;
    for scheme in ["http", "https", "socks5"] {
        let (listener, tls) = (
            TcpListener::bind("127.0.0.1:0").await.unwrap(),
            cluster.acceptor(),
        );
        let url = format!("{scheme}://me:word@{}", listener.local_addr().unwrap());
        let _tunnel = AbortOnDropHandle::new(tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                let tls = tls.clone();
                tokio::spawn(async move {
                    match scheme {
                        "http" => connect(client, target).await,
                        "https" => connect(tls.accept(client).await?, target).await,
                        _ => socks(client, target).await,
                    }
                });
            }
        }));
        let mut kubeconfig =
            kubeconfig_with(cluster, json!({"token": cluster.plane.token("admin")}));
        let fields = &mut kubeconfig["clusters"][0]["cluster"];
        *fields = fields
            .take()
            .with("server", format!("https://{NAME}"))
            .with("tls-server-name", "localhost")
            .with("proxy-url", url);
        assert_works_as_with_kubectl(cluster, &kubeconfig).await;
        assert_serves(cluster, using(cluster, &kubeconfig)).await;
    }
}

#[tokio::test]
async fn another_scheme_is_refused_and_not_bypassed() {
    let cluster = cluster().await;
    let mut kubeconfig = kubeconfig_with(cluster, json!({"token": cluster.plane.token("admin")}));
    kubeconfig["clusters"][0]["cluster"]["proxy-url"] = "ftp://me:word@127.0.0.1:1".into();
    let file = cluster.file("kubeconfig", kubeconfig.to_string());
    let message = kubeveil(&["pending", "--kubeconfig", file.to_str().unwrap()])
        .await
        .failed();
    assert!(
        message.contains("proxy-url must be") && !message.contains("word"),
        "{message}"
    );
}
