//! A second apiserver on the shared etcd, with the settings that trip proxies up.

use std::path::PathBuf;

use kubeveil_local::{ApiServer, Authority, ProxyOptions};
use serde_json::{Value, json};
use tokio::sync::OnceCell;

use super::cluster;

/// How many HTTP/2 streams it allows on a connection.
pub const FUSSY_STREAMS: usize = 20;
const SERVER_NAME: &str = "api.example.com";

/// It sends GOAWAY at random, allows few streams, picks its certificate by SNI, and audits
/// PodTemplates.
pub struct Fussy {
    /// The process.
    pub apiserver: ApiServer,
    /// Its audit log.
    pub audit_log: PathBuf,
    kubeconfig: PathBuf,
}

/// Started on first use.
pub async fn fussy() -> &'static Fussy {
    static SHARED: OnceCell<Fussy> = OnceCell::const_new();
    SHARED.get_or_init(start).await
}

async fn start() -> Fussy {
    let cluster = cluster().await;
    let authority = Authority::new("by-name", cluster.plane.scratch()).unwrap();
    let named = authority.serving(&[SERVER_NAME]).unwrap();
    let (certificate, key) = (named.cert_file.display(), named.key_file.display());
    let rules = json!([{"level": "Metadata", "resources": [{"resources": ["podtemplates"]}]}]);
    let policy = json!({"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "rules": rules});
    let policy = cluster.file("policy.json", policy.to_string());
    let audit_log = cluster.plane.scratch().unique("audit.log");
    let flags = [
        "--goaway-chance=0.02".to_owned(),
        format!("--http2-max-streams-per-connection={FUSSY_STREAMS}"),
        format!("--tls-sni-cert-key={certificate},{key}:{SERVER_NAME}"),
        format!("--audit-policy-file={}", policy.display()),
        format!("--audit-log-path={}", audit_log.display()),
    ];
    let apiserver = cluster.plane.start_apiserver(&flags).await.unwrap();

    let mut by_name = apiserver.endpoint().clone();
    by_name.ca_pem = Some(authority.pem());
    let mut kubeconfig = by_name.kubeconfig(&cluster.plane.admin());
    kubeconfig["clusters"][0]["cluster"]["tls-server-name"] = Value::from(SERVER_NAME);
    Fussy {
        apiserver,
        audit_log,
        kubeconfig: cluster.file("kubeconfig", kubeconfig.to_string()),
    }
}

impl Fussy {
    /// For a proxy in front of it, which trusts only the certificate that SNI selects.
    pub fn options(&self) -> ProxyOptions {
        ProxyOptions {
            kubeconfig: Some(self.kubeconfig.clone()),
            ..ProxyOptions::default()
        }
    }
}
