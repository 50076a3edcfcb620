// A simulator in JavaScript, for Node 18 or later: 16 poles on carts, with the physics of Barto, Sutton and Anderson.
//   muster run cartpole_external
//   MUSTER_SIMULATOR_KEY=... node clients/cartpole.js [URL]

const url = `${process.argv[2] ?? "http://127.0.0.1:7480"}/v1/step`;
const headers = { Authorization: `Bearer ${process.env.MUSTER_SIMULATOR_KEY}` };
const simulator = `node-${process.pid}`;

class CartPole {
  reset(seed) {
    const draw = () => (seed = (Math.imul(seed, 1664525) + 1013904223) >>> 0) / 2 ** 32;
    this.state = Array.from({ length: 4 }, () => (draw() - 0.5) / 10);
    this.steps = 0;
    return { observation: this.state };
  }

  step(action) {
    const [place, speed, angle, spin] = this.state;
    const push = ((action ? 10 : -10) + 0.05 * spin ** 2 * Math.sin(angle)) / 1.1;
    const turn = (9.8 * Math.sin(angle) - Math.cos(angle) * push) / (0.5 * (4 / 3 - Math.cos(angle) ** 2 / 11));
    const rates = [speed, push - (0.05 * turn * Math.cos(angle)) / 1.1, spin, turn];
    this.state = this.state.map((value, index) => value + 0.02 * rates[index]);
    const terminated = Math.abs(this.state[0]) > 2.4 || Math.abs(this.state[2]) > Math.PI / 15;
    return { observation: this.state, reward: 1, terminated, truncated: ++this.steps === 500 };
  }
}

// Sends the same request until it has its orders, for five minutes at most without an answer.
async function exchange(request, envs) {
  const body = JSON.stringify({ simulator, request, envs });
  for (let failures = 0; failures < 1500; ) {
    const response = await fetch(url, { method: "POST", headers, body }).catch(() => null);
    const reply = await response?.json().catch(() => null);
    if (reply?.error) throw new Error(reply.error);
    if (reply && reply.state !== "wait") return reply.envs;
    failures = reply ? 0 : failures + 1;
    if (!reply) await new Promise((wake) => setTimeout(wake, 200));
  }
  throw new Error(`No collector has answered at ${url}.`);
}

async function main() {
  const poles = Array.from({ length: 16 }, () => new CartPole());
  let orders = poles.map(() => ({}));
  for (let request = 0; orders; request++) {
    const carryOut = ({ reset, action }, place) =>
      reset ? poles[place].reset(reset.seed) : action === undefined ? {} : poles[place].step(action);
    orders = await exchange(request, orders.map(carryOut));
  }
}

main();
