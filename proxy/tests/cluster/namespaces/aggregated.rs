//! An aggregated API that, like many, never looks at namespaces.

use std::convert::Infallible;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;
use tokio_util::task::AbortOnDropHandle;

use super::*;

const VERSION: &str = "stand-in.example.com/v1";
const SERVICES: &str = "/apis/apiregistration.k8s.io/v1/apiservices";

/// Accepts every write and counts it, and stores nothing.
fn answer(request: &http::Request<Incoming>, writes: &AtomicUsize) -> http::Response<String> {
    let (status, body) = if request.method() != Method::GET {
        writes.fetch_add(1, Ordering::SeqCst);
        (
            201,
            named("a").with("apiVersion", VERSION).with("kind", "Thing"),
        )
    } else if request.uri().path() == format!("/apis/{VERSION}") {
        let things =
            json!({"name": "things", "kind": "Thing", "namespaced": true, "verbs": ["create"]});
        (
            200,
            json!({"kind": "APIResourceList", "groupVersion": VERSION, "resources": [things]}),
        )
    } else {
        (
            404,
            json!({"apiVersion": "v1", "kind": "Status", "code": 404}),
        )
    };
    let response = http::Response::builder()
        .status(status)
        .header("content-type", JSON);
    response.body(body.to_string()).unwrap()
}

async fn serve(listener: TcpListener, tls: TlsAcceptor, writes: Arc<AtomicUsize>) {
    while let Ok((stream, _)) = listener.accept().await {
        let (handshake, writes) = (tls.accept(stream), writes.clone());
        tokio::spawn(async move {
            let service =
                service_fn(|it| std::future::ready(Ok::<_, Infallible>(answer(&it, &writes))));
            if let Ok(stream) = handshake.await {
                let _ = http1::Builder::new()
                    .serve_connection(TokioIo::new(stream), service)
                    .await;
            }
        });
    }
}

#[tokio::test]
async fn an_aggregated_api_gets_no_create_for_a_closed_namespace() {
    let (cluster, _turn) = stock().await;
    let certificate = cluster.plane.authority().serving(&[]).unwrap();
    let chain = vec![CertificateDer::from_pem_slice(certificate.cert_pem.as_bytes()).unwrap()];
    let key = PrivateKeyDer::from_pem_slice(certificate.key_pem.as_bytes()).unwrap();
    let tls = cluster
        .plane
        .apiserver()
        .endpoint()
        .tls_config(&Credential::Anonymous)
        .unwrap();
    let tls = rustls::ServerConfig::builder_with_provider(tls.crypto_provider().clone());
    let tls = tls
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth();
    let tls = TlsAcceptor::from(Arc::new(tls.with_single_cert(chain, key).unwrap()));
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
    let (port, writes) = (
        listener.local_addr().unwrap().port(),
        Arc::new(AtomicUsize::new(0)),
    );
    let _server = AbortOnDropHandle::new(tokio::spawn(serve(listener, tls, writes.clone())));

    let (open, missing) = (
        cluster.namespace().await,
        Namespace::named(&unique("missing")),
    );
    let service = json!({"type": "ExternalName", "externalName": "localhost"});
    cluster
        .create(open.path("services"), named("api").with("spec", service))
        .await;
    let registration = named("v1.stand-in.example.com").with(
        "spec",
        json!({
            "group": "stand-in.example.com", "version": "v1", "insecureSkipTLSVerify": true,
            "groupPriorityMinimum": 100, "versionPriority": 100,
            "service": {"namespace": open.name, "name": "api", "port": port},
        }),
    );
    cluster.create(SERVICES, registration).await;
    let creates = |ns: &Namespace| {
        let (thing, path) = (named("a"), ns.path_in(VERSION, "things/a"));
        let post = Request::post(ns.path_in(VERSION, "things"), &thing);
        [
            post,
            Request::put(&path, &thing),
            Request::apply(&path, "test", &thing),
        ]
    };
    cluster.answers(&creates(&missing)[0], 201).await;

    let proxy = cluster.proxy("{}").await;
    let held = named(&unique("closing")).with("spec.finalizers", ["example.com/held"]);
    let closing = cluster.namespace_from(held).await;
    for create in creates(&closing) {
        assert_eq!(proxy.send(create).await.status, 201);
    }
    let accepted = writes.load(Ordering::SeqCst);
    // It bypasses this proxy, as a delete through another replica would.
    cluster.delete(closing.itself()).await;
    for (ns, status, words) in [
        (&closing, 403, "being terminated"),
        (&missing, 404, "namespaces"),
    ] {
        for create in creates(ns) {
            assert_refused(&proxy.send(&create).await, status, words, create);
        }
    }
    assert_eq!(writes.load(Ordering::SeqCst), accepted);
    cluster
        .delete(format!("{SERVICES}/v1.stand-in.example.com"))
        .await;
}
