// Chats, in the browser's database. Local storage has no room for pictures.

function result(request) {
  return new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}

const opening = indexedDB.open("deltaport");
opening.onupgradeneeded = () => opening.result.createObjectStore("chats", { keyPath: "id" });
const database = result(opening);

async function withChats(mode, act) {
  return result(act((await database).transaction("chats", mode).objectStore("chats")));
}

export const load = (id) => withChats("readonly", (chats) => chats.get(id));
export const remove = (id) => withChats("readwrite", (chats) => chats.delete(id));

/** If another tab has changed the chat meanwhile, this one goes on as a copy. */
export async function save(chat) {
  const stored = await load(chat.id);
  if (stored && stored.changed !== chat.changed) chat.id = create().id;
  chat.changed = Date.now();
  await withChats("readwrite", (chats) => chats.put(chat));
}

export const create = () => ({ id: crypto.getRandomValues(new Uint32Array(2)).join("-"), messages: [] });

/** The latest first. */
export async function all() {
  return (await withChats("readonly", (chats) => chats.getAll())).sort((a, b) => b.changed - a.changed);
}
