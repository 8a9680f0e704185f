//! The dispersion `phi`, whose prior is `1 / phi`, optionally truncated to `phi >= 1`.

use rand_distr::{Distribution, Exp1, Gamma};

use epiknot_numerics::random::Stream;
use epiknot_numerics::special::{gamma::ln_gamma, incomplete};

/// The table's nodes for each standard deviation of the gamma distribution. The interpolation error is under 0.001.
const NODES_PER_SD: f64 = 16.0;

pub struct Dispersion {
    /// Half the degrees of freedom.
    shape: f64,
    gamma: Gamma<f64>,
    /// The log marginal likelihood at evenly spaced SSEs, as far as the truncation affects it; else empty.
    table: Vec<f64>,
    nodes_per_sse: f64,
}

impl Dispersion {
    pub fn new(df: usize, has_floor: bool) -> Self {
        let shape = df as f64 / 2.0;
        let nodes_per_sse = NODES_PER_SD / (2.0 * shape.sqrt());
        let max_sse = 2.0 * (shape + 8.0 * shape.sqrt() + 16.0);
        let node_count = if has_floor { (max_sse * nodes_per_sse) as usize } else { 0 };
        let evaluate_node = |node: usize| match node as f64 / nodes_per_sse {
            0.0 => -shape * std::f64::consts::LN_2 - ln_gamma(shape + 1.0),
            sse => incomplete::gamma(shape.ln(), (0.5 * sse / shape).ln()).lower - shape * sse.ln(),
        };
        let gamma = Gamma::new(shape, 1.0).expect("df is positive");
        Self { shape, gamma, table: (0..node_count).map(evaluate_node).collect(), nodes_per_sse }
    }

    /// The log of the likelihood's integral over `phi`, up to a constant.
    #[inline]
    pub fn compute_log_marginal(&self, sse: f64) -> f64 {
        let position = sse * self.nodes_per_sse;
        if position + 1.0 < self.table.len() as f64 {
            let node = position as usize;
            return self.table[node] + (position - node as f64) * (self.table[node + 1] - self.table[node]);
        }
        -self.shape * sse.ln()
    }

    /// Draws `phi` from its conditional posterior. Each rejection sampler accepts over a tenth of its proposals.
    pub fn draw(&self, sse: f64, rng: &mut Stream) -> f64 {
        let rate = 0.5 * sse;
        if !self.table.is_empty() && rate < (self.shape - self.shape.sqrt()).max(0.5 * self.shape) {
            // The log density of ln(phi) is concave, so its tangent at 0 is an envelope.
            loop {
                let [proposal, threshold]: [f64; 2] = [Exp1.sample(rng), Exp1.sample(rng)];
                let log_phi = proposal / (self.shape - rate);
                if rate * ((-log_phi).exp_m1() + log_phi) <= threshold {
                    return log_phi.exp();
                }
            }
        }
        loop {
            let phi = rate / self.gamma.sample(rng);
            if self.table.is_empty() || phi >= 1.0 {
                return phi;
            }
        }
    }
}
